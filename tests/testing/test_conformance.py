import numpy as np
import pytest

import sim_npu as npu
from sim_npu.testing import check_mla


def decode(q, q_rope, kv, kv_rope, table, lengths, *, scale, bug=None, return_lse=False):
    outs, lses = [], []
    for b, length in enumerate(lengths):
        pages = table[b, : -(-length // 128)]
        pages = {"no table": np.arange(len(pages)), "sorted pages": np.sort(pages)}.get(bug, pages)
        pages = table[0, : len(pages)] if bug == "first row of the table" else pages
        latent, rope = (np.vstack(x[pages, :, 0]).astype("f4") for x in (kv, kv_rope))
        at = np.arange(length)
        keys = {
            "one too few": at[: length - (length > 200)],
            "one too many": np.arange(min(length + 1, len(latent))),
            "first key lost": at[int(length > 200) :],
            "unmasked tail": slice(None),
            "1024 keys at most": at[:1024],
            "int16 lengths": at[: abs(int(np.array(length).astype("i2")))],
            "page starts lost": at[(at % 128 > 0) | (at == 0)],
            "partial page lost": at[: length // 128 * 128 or length],
        }.get(bug, at)
        latent, rope = latent[keys], rope[keys]
        rope = np.roll(rope, 32, -1) if bug == "swapped rotary halves" else rope
        scores = q[b].astype("f4") @ latent.T + (bug != "no rope") * q_rope[b].astype("f4") @ rope.T
        scores *= {"wrong scale": 576**-0.5, "fixed scale": 192**-0.5}.get(bug, scale)
        scores = scores.astype(q.dtype).astype("f4") if bug == "half scores" else scores
        lse = np.logaddexp.reduce(scores.astype("f8"), axis=-1)
        weights = np.exp(scores - lse[:, None]).astype("f4")
        if bug == "unstable softmax":
            weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
        outs.append(weights @ latent)
        lses.append(lse / np.log(2) if bug == "base 2" else lse)
    return (np.stack(outs), np.stack(lses)) if return_lse else np.stack(outs)


def planted(bug):
    return lambda *arrays, **options: decode(*arrays, bug=bug, **options)


def test_a_right_implementation_passes():
    results = check_mla(decode, dtypes=["float16", "bf16", np.float32], heads=[1, 5], lse=True)
    assert len(results) == 3 * 2 * 8 * 2


def test_our_kernel_passes_with_several_tokens_on_nz():
    assert check_mla(
        npu.kernels.mla_decode,
        dtypes="bf16",
        heads=2,
        layouts="nz",
        tokens=3,
        lse=True,
        lengths=[129, 700],
    )


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize(
    ("bug", "said"),
    [
        ("one too few", "cause: the length is one too short"),
        ("one too many", "cause: the length is one too long"),
        ("first key lost", "long"),
        ("unmasked tail", "cause: the length is rounded up"),
        ("1024 keys at most", "cause: keys past 1024"),
        ("int16 lengths", "very long"),
        ("page starts lost", "page edges"),
        ("partial page lost", "cause: the last, partial page"),
        ("no table", "cause: the block table is ignored"),
        ("sorted pages", "ragged"),
        ("first row of the table", "cause: every sequence reads the first"),
        ("no rope", "cause: the rotary part is ignored"),
        ("swapped rotary halves", "page edges"),
        ("wrong scale", "scaled by about 0.0417, not by 0.0722"),
        ("fixed scale", "scaled by about 0.0722, not by 0.135"),
        ("half scores", "large scores"),
        ("unstable softmax", "cause: the softmax overflows"),
    ],
)
def test_a_planted_bug_is_caught_and_the_usual_ones_are_named(bug, said):
    with pytest.raises(AssertionError, match=said):
        check_mla(planted(bug), dtypes="float16" if "scale" in bug else "bfloat16", heads=8)


def test_your_own_lengths_and_block_size():
    seen = []

    def kernel(*arrays, **options):
        seen.append((arrays[2].shape[1], arrays[5].tolist()))
        return npu.kernels.mla_decode(*arrays, **options)

    check_mla(kernel, dtypes="float16", lengths=[33, 5], block_size=16)
    assert seen == [(16, [33, 5])] * 2


@pytest.mark.parametrize("length", [129, 4096])
def test_generated_inputs_make_the_last_key_matter(length):
    params = npu.ops.MultiLatentAttention(head_num=8, kv_head_num=1, qk_scale=0.07, cache_mode=1)
    for seed in range(5):
        inputs = npu.testing.make_inputs(params, lengths=[length], seed=seed)
        short = inputs | {"contextLens": inputs["contextLens"] - 1}
        right, wrong = (npu.testing.reference(params, each)[0] for each in (inputs, short))
        assert abs(right - wrong).max() > 1


def test_comparisons_take_torch_tensors():
    torch = pytest.importorskip("torch")
    npu.torch_backend.install()
    x = torch.ones(3, dtype=torch.bfloat16, requires_grad=True).npu()
    assert npu.testing.compare(x, np.ones(3)).tolerance == 2**-6
    with pytest.raises(AssertionError, match="got 2"):
        npu.testing.assert_close(x + x, x)


def test_a_wrong_lse_is_caught():
    with pytest.raises(AssertionError, match="lse is off"):
        check_mla(planted("base 2"), dtypes="float16", lse=True)


def test_a_failure_says_where():
    def spoiled(*arrays, scale):
        out = decode(*arrays, scale=scale)
        out[arrays[-1] == 128, 7, 300] += 1
        return out

    with pytest.raises(AssertionError, match=r"1 of 8 .*\n  page edges .*float16") as error:
        check_mla(spoiled, dtypes="float16")
    assert "sequence 1 (length 128), head 7, channel 300" in str(error.value)


def test_unused_rows_and_entries_can_be_tame():
    def fussy(q, q_rope, kv, kv_rope, table, lengths, *, scale):
        if np.isnan(kv).any() or np.isnan(kv_rope).any() or table.min() < 0:
            raise IndexError("unused")
        return decode(q, q_rope, kv, kv_rope, table, lengths, scale=scale)

    check_mla(fussy, dtypes="float16", nan_rows=False, negative_entries=False)
    with pytest.raises(IndexError, match="check_mla's case: page edges"):
        check_mla(fussy, dtypes="float16", nan_rows=False)


def test_a_torch_output_is_read():
    torch = pytest.importorskip("torch")
    assert check_mla(lambda *a, **k: torch.tensor(decode(*a, **k)).bfloat16(), dtypes="bf16")


@pytest.mark.parametrize(
    ("output", "says"),
    [(None, "one array"), ((1, 2), "lse=True"), (np.zeros(3), r"one key .*shape \[1, 16, 512\]")],
)
def test_an_output_of_the_wrong_form_is_named(output, says):
    with pytest.raises(AssertionError, match=says):
        check_mla(lambda *_, scale: output)


@pytest.mark.parametrize(
    "option",
    [{"dtypes": ()}, {"dtypes": "int8"}, {"heads": 0}, {"layouts": "zn"}, {"tolerance": np.nan}],
)
def test_a_bad_option_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        check_mla(decode, **option)
