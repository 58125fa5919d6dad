"""Sparse attention over the plug-in's int8 cache, whose rows it packs itself."""

from tests.engine import models, runs

pytestmark = runs.needs_newer


def test_deepseek_with_an_int8_cache(tmp_path):
    model = models.save(models.deepseek_sparse(), tmp_path)
    trace = tmp_path / "trace.json"
    run = runs.served(tmp_path, kv_cache_dtype="int8", flags=[f"--trace={trace}"])
    runs.assert_findings(run.output)
    runs.assert_logprobs(model, run.results)
    assert all(x in trace.read_text() for x in ("KvQuantSparseFlashAttention", "DynamicBlockQuant"))
