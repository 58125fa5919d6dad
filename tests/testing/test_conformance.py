import numpy as np
import pytest

import sim_npu as npu
from sim_npu.testing import check_mla


def decode(q, q_rope, kv, kv_rope, table, lengths, *, scale, bug=None, return_lse=False):
    outs, lses = [], []
    for b, length in enumerate(lengths):
        pages = table[b, : -(-length // 128)]
        pages = {"no table": np.arange(len(pages)), "sorted pages": np.sort(pages)}.get(bug, pages)
        keys = {
            "one too few": slice(length - (length > 200)),
            "one too many": slice(length + 1),
            "first key lost": slice(int(length > 200), length),
            "unmasked tail": slice(None),
            "1024 keys at most": slice(min(length, 1024)),
        }.get(bug, slice(length))
        latent, rope = (np.vstack(x[pages, :, 0])[keys].astype("f4") for x in (kv, kv_rope))
        scores = q[b].astype("f4") @ latent.T + (bug != "no rope") * q_rope[b].astype("f4") @ rope.T
        scores *= {"wrong scale": 576**-0.5, "fixed scale": 192**-0.5}.get(bug, scale)
        lse = np.logaddexp.reduce(scores.astype("f8"), axis=-1)
        outs.append(np.exp(scores - lse[:, None]).astype("f4") @ latent)
        lses.append(lse / np.log(2) if bug == "base 2" else lse)
    return (np.stack(outs), np.stack(lses)) if return_lse else np.stack(outs)


def planted(bug):
    return lambda *arrays, **options: decode(*arrays, bug=bug, **options)


def test_a_right_implementation_passes():
    results = check_mla(decode, dtypes=["float16", "bf16", np.float32], heads=[1, 5], lse=True)
    assert len(results) == 3 * 2 * 6 * 2


def test_our_kernel_passes_with_several_tokens_on_nz():
    assert check_mla(
        npu.kernels.mla_decode, dtypes="bf16", heads=2, layouts="nz", tokens=3, lse=True
    )


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("nan_rows", [True, False])
@pytest.mark.parametrize(
    ("bug", "case"),
    [
        ("one too few", "long"),
        ("one too many", "one key"),
        ("first key lost", "long"),
        ("unmasked tail", "page edges"),
        ("1024 keys at most", "ragged"),
        ("no table", "ragged"),
        ("sorted pages", "ragged"),
        ("no rope", "page edges"),
        ("wrong scale", "page edges"),
        ("fixed scale", "long"),
    ],
)
def test_typical_bugs_are_caught(bug, case, nan_rows):
    with pytest.raises(AssertionError, match=rf"\n  {case} \(lengths"):
        check_mla(planted(bug), dtypes="bfloat16", nan_rows=nan_rows)


def test_a_wrong_lse_is_caught():
    with pytest.raises(AssertionError, match="lse is off"):
        check_mla(planted("base 2"), dtypes="float16", lse=True)


def test_a_failure_says_where():
    def spoiled(*arrays, scale):
        out = decode(*arrays, scale=scale)
        out[arrays[-1] == 128, 7, 300] += 1
        return out

    with pytest.raises(AssertionError, match=r"1 of 6 .*\n  page edges .*float16") as error:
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
