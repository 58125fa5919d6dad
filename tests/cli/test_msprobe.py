"""`replay` and `inspect` on msProbe's dumps. The device's outputs here are float64's, rounded."""

import json
import os
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from msprobe_dumps import Writer, write_example  # noqa: E402

RANK, SILU = Path("dump/step0/rank0"), "Functional.silu.0.forward"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def dump(cli):
    return Writer(RANK)


@pytest.fixture
def verdicts(cli, dump):
    def replayed():
        rows = cli("replay", dump.write(), "--json").json["operations"]
        return [row["detail"] if row["verdict"] == "ignored" else row["verdict"] for row in rows]

    return replayed


def values_of(name, folder=RANK):
    return folder / "dump_tensor_data" / f"{name}.output.0.pt"


@pytest.mark.parametrize(
    "level", ["dump", "dump/step0", RANK, RANK / "dump.json", RANK / "dump_tensor_data"]
)
def test_any_level_of_a_clean_dump_passes(cli, level):
    write_example(RANK)
    done = cli("replay", level, "--json")
    assert (done.status, done.json["counts"]) == (0, {"match": 2, "ignored": 1})
    assert done.json["operations"][1]["path"] == f"step0/rank0/{SILU}"


def test_the_first_wrong_call_is_named_with_its_module_and_line(cli):
    for step in (10, 2, 1):
        folder = write_example(Path(f"dump/step{step}/rank0"))
        if step > 1:
            torch.save(torch.full((4, 32), 99.0).bfloat16(), values_of(SILU, folder))
    done = cli("replay", "dump", "--plot=errors.png")
    assert (done.status, Path("errors.png").exists()) == (1, True)
    assert (
        f"First to diverge: step2/rank0/{SILU}\n  in Module.mlp.Mlp.forward.0\n"
        "  at /home/me/model.py:12: return F.silu(self.up(x))\n  output 0 at axis 0 "
    ) in done.out
    assert done.out.endswith("4 match, 3 ignored, 2 diverged.\n")


CALLS = {
    "Functional.linear": (F.linear, (8, 256), (32, 256)),
    "Tensor.__add__": (torch.add, (8, 64), (64,)),
    "Torch.sum": (torch.sum, (8, 64)),
    "Functional.gelu": (F.gelu, (8, 64)),
    "Functional.scaled_dot_product_attention": (F.scaled_dot_product_attention, *[(2, 8, 32)] * 3),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1e-4, 30])
def test_roundings_pass_and_small_faults_do_not_at_any_scale(dump, verdicts, dtype, size):
    fault = 0.05 if dtype == torch.bfloat16 else 0.001
    for call, (function, *shapes) in CALLS.items():
        inputs = [torch.randn(shape).to(dtype) for shape in shapes]
        inputs[-1] *= size
        exact = function(*(x.double() for x in inputs))
        one = exact.clone()
        one.view(-1)[exact.abs().argmax()] *= 1 + fault
        for output in (exact, one, exact * (1 + fault / 2)):
            dump.add(call, output.to(dtype), *inputs)
    assert verdicts() == ["match", "diverged", "diverged"] * len(CALLS)


def test_an_error_that_is_small_everywhere_shows_on_the_whole(dump, verdicts):
    x = torch.randn(8, 64)
    for roundings in (0.8, 1.5):
        dump.add("Torch.exp", x.exp() * (1 + roundings * 2**-16), x)
    assert verdicts() == ["match", "diverged"]


def test_a_sum_that_cancels_may_lose_what_float32_loses(dump, verdicts):
    x = torch.randn(2048)
    x = torch.cat([x, -x.flip(0)])
    for total in (2e-5, 0.1):
        dump.add("Tensor.sum", torch.tensor(total), x)
    assert verdicts() == ["match", "diverged"]


def test_a_mask_does_not_hide_an_error_beside_it(dump, verdicts):
    x = torch.randn(4, 32).masked_fill(torch.arange(32) > 3, -1e9)
    wrong = x.log_softmax(-1)
    wrong[2, 1] += 0.01
    dump.add("Torch.log_softmax", wrong, x, -1)
    assert verdicts() == ["diverged"]


def test_the_devices_own_calls_are_gated_and_compared(dump, verdicts):
    x, gamma = torch.randn(4, 64).bfloat16(), torch.randn(64).bfloat16()
    rstd = (x.double().square().mean(-1, keepdim=True) + 1e-6).rsqrt().float()
    y = (x * rstd).bfloat16() * gamma  # Rounded twice.
    for outputs in ((y, rstd), (y, rstd * 1.001)):
        dump.add("NPU.npu_rms_norm", outputs, x, gamma, epsilon=1e-6)
    dump.add("NPU.npu_rms_norm", (y, rstd), x, gamma[:5])
    dump.add("NPU.npu_not_modelled", y, x)
    cache, slots = torch.zeros(1, 128, 1, 64).bfloat16(), torch.arange(4, dtype=torch.int32)
    for at in (slots, slots + 126):
        dump.add("NPU._npu_reshape_and_cache", None, x[:, None], x[:, None], cache, cache, at)
    expected = ["match", "diverged", "refused", "skipped", "result not dumped", "undefined"]
    assert verdicts() == expected


def test_any_choice_among_equal_values_is_right(dump, verdicts):
    x, t = torch.tensor([[1.0, 5, 5, 0, 5]]), torch.tensor
    for at in ([4, 2], [4, 4], [4, 0], [4, 7]):
        dump.add("Tensor.topk", (t([[5.0, 5]]), t([at])), x, 2)
    dump.add("Torch.argmax", t(4), x)
    dump.add("Torch.max", (t([5.0]), t([2])), x, dim=1)
    dump.add("Torch.topk", (t([[1.0, 5, 5, 5]]), t([[0, 4, 1, 2]])), x, 4, sorted=False)
    for stable in (False, True):
        dump.add("Torch.argsort", t([[3, 0, 4, 2, 1]]), x, stable=stable)
    assert verdicts() == ["match", *["diverged"] * 3, *["match"] * 4, "diverged"]


def test_what_the_dump_leaves_open_is_tried_each_way(dump, verdicts):
    x = torch.randn(4, 4)
    host = x.double()
    host.on_host = True
    dump.add("Torch.matmul", x.bfloat16() @ x.bfloat16(), x, x)  # Under autocast.
    dump.add("Tensor.to", x.half(), x, torch.device("cpu"), torch.float16)
    dump.add("Tensor.to", x, x, "npu:7")
    dump.add("Torch.norm", torch.linalg.norm(x, 2), x, 2)
    dump.add("Torch.norm", torch.norm(x, 2), x, 2)
    dump.add("Torch.full", torch.full((2,), 1.5).bfloat16(), (2,), 1.5, device="npu:3")
    dump.add("Tensor.__getitem__", x[[0, 2]], x, [0, 2])
    dump.add("Torch.softmax", host.softmax(0), host, 0)
    dump.add("Tensor.add_", x + 1, x, 1)
    dump.add("Torch.equal", True, x, x)
    assert verdicts() == ["match"] * 10


def test_a_wrong_shape_dtype_or_answer_diverges(dump, verdicts):
    x = torch.randn(4, 4)
    for output in (x.exp()[:2], x.exp().double(), x.exp().index_fill(0, torch.tensor(1), np.nan)):
        dump.add("Torch.exp", output, x)
    dump.add("Torch.equal", False, x, x)
    for source in (x.round().bfloat16(), x.long()):
        dump.add("Tensor.float", source.bfloat16(), source)
    assert verdicts() == ["diverged"] * 6


def test_what_a_call_writes_in_place_is_compared_where_it_is_next_read(dump, verdicts):
    query, (keys, values) = torch.randn(1, 2, 64).half(), torch.randn(2, 1, 128, 2, 64).half()
    heads = (x.double().transpose(0, 1) for x in (query, keys[0, :16], values[0, :16]))
    right = F.scaled_dot_product_attention(*heads).half().view(1, 128)
    lengths = torch.tensor([16], dtype=torch.int32)
    lengths.on_host = True
    arguments = query, keys, values, 2, 2, 0.125, torch.zeros(1, 1, dtype=torch.int32), lengths
    dump.add("NPU._npu_paged_attention", None, *arguments, out=torch.zeros_like(query))
    assert verdicts() == ["result not dumped"]
    dump.add("Torch.neg", -right * 1.1, right * 1.1)
    assert verdicts() == ["skipped", "match"]
    dump.add("Torch.neg", -right, right)
    dump.add("NPU.npu_not_modelled", None, right)
    assert verdicts() == ["match", "match", "match", "skipped"]


def test_a_modules_output_must_be_that_of_the_call_which_it_repeats(cli, dump, verdicts):
    x, parents = torch.randn(4, 4), {}
    for at, output in enumerate((x.exp(), x.exp().T, x.exp(), x.sin())):
        module = f"Module.layers.{at}.Act.forward.0"
        parents[dump.add("Torch.exp", x.exp(), x)] = module
        dump.data[module] = dump.data.pop(dump.add(f"Act{at}", output, x))
    parents["Tensor.to.0.forward"] = parents["Tensor.stride.0.forward"] = None
    (RANK / "construct.json").write_text(json.dumps(parents))
    assert verdicts()[1::2] == ["module", "module", "module", "module's own work"]
    done = cli("replay", RANK)
    assert (done.status, "a fault there would not show: Act (1)." in done.out) == (0, True)
    assert 'not dumped: Tensor.to (1). Dump with "risk_level": "ALL"' in done.out
    changed = x.exp()
    changed[1, 2] += 1e-3
    torch.save(changed, values_of("Act2.0.forward"))
    assert verdicts()[1::2] == ["module", "module", "diverged", "module's own work"]


def test_what_cannot_be_compared_is_counted_and_is_no_pass(cli, dump, verdicts):
    x = torch.randn(4, 8)
    dump.add("Functional.dropout", x * 2, x, 0.5, True)
    dump.add("Torch.multinomial", x, x, 1)
    dump.add("NPU.npu_fusion_attention", x, x, x, x, 1, "BSH", keep_prob=0.9)
    dump.add("Functional.scaled_dot_product_attention", x, x, x, x, dropout_p=0.5)
    dump.add("Distributed.all_reduce", x * 2, x)
    dump.add("Torch.empty_like", x * 2, x)
    dump.add("Tensor.stride", (1, 4), x)
    dump.add("Tensor.__setitem__", None, x, slice(1), 0)
    dump.data["Torch.exp.0.backward"] = {"input": [None], "output": [None]}
    reasons = [*["random"] * 4, "collective", "uninitialised", "layout", "result not dumped"]
    assert verdicts() == [*reasons, "backward"]
    assert cli("replay", RANK, "--accept=skipped").status == 1
    dump.add("Functional.dropout", x, x, 0.5, False)
    done = cli("replay", dump.write())
    assert done.status == 0
    assert "Distributed.all_reduce (1), Tensor.__setitem__ (1), the backward pass (1)." in done.out


def test_missing_values_are_skipped_and_not_sought_where_the_dump_was_made(cli):
    elsewhere = write_example(Path("elsewhere")).resolve() / "dump_tensor_data"
    index = write_example(RANK) / "dump.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"dump_data_dir": str(elsewhere)}))
    values_of(SILU).unlink()
    assert cli("replay", RANK, "--json").json["counts"] == {"match": 1, "skipped": 1, "ignored": 1}
    assert [cli("replay", RANK, *flags).status for flags in ([], ["--accept=skipped"])] == [1, 0]
    values_of(SILU).symlink_to(elsewhere / values_of(SILU).name)
    done = cli("replay", RANK)
    assert (done.status, "leads out of the dump folder" in done.err) == (2, True)
    index.write_text(index.read_text().replace(f'"{SILU}.output', f'"{elsewhere}/{SILU}.output'))
    done = cli("replay", RANK)
    assert (done.status, "expected the name of a file" in done.err) == (2, True)


def test_statistics_get_advice_and_need_no_pytorch(cli, monkeypatch):
    write_example(Path("values"))
    writer, x = Writer(RANK, task="statistics"), torch.tensor([-1.0, 0])
    writer.add("Torch.abs", x / 0 * 0, x / 0 * 0)
    writer.add("Torch.reciprocal", x.reciprocal(), x)
    writer.add("Torch.sqrt", x.sqrt(), x)
    monkeypatch.setitem(sys.modules, "torch", None)
    done = cli("replay", writer.write(), "--accept=skipped")
    assert done.status == 1
    assert "inputs have none is step0/rank0/Torch.sqrt.0.forward" in done.out
    assert json.loads(done.out.splitlines()[-2])["risk_level"] == "ALL"
    (shown,) = cli("inspect", RANK / "dump.json", "--json").json["dumps"]
    firsts = shown["first_nan"]["name"], shown["first_inf"]["name"]
    assert firsts == ("Torch.sqrt.0.forward", "Torch.reciprocal.0.forward")
    assert "Torch.sqrt.0.forward(float32[2]) -> float32[2]  (max nan" in cli("inspect", "dump").out
    done = cli("replay", "values")
    assert (done.status, "pip install 'sim-npu[torch]'" in done.err) == (2, True)


def test_sorted_keys_are_pointed_out(cli):
    index = write_example(RANK) / "dump.json"
    assert "reordered" not in cli("replay", RANK).err
    index.write_text(json.dumps(json.loads(index.read_text()), sort_keys=True))
    assert all("reordered its keys" in cli(each, RANK).err for each in ("replay", "inspect"))


def test_a_neighbour_that_was_cut_short_is_pointed_out(cli):
    (write_example(RANK) / "construct.json").write_text('{"Functional.')
    done = cli("replay", RANK)
    assert (done.status, "construct.json: not a JSON object" in done.err) == (0, True)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("fault", ["trap", "old trap", "cut", "swollen", "expanded", "list"])
def test_a_file_that_is_no_plain_tensor_is_refused(cli, fault):
    write_example(RANK)
    path = values_of(SILU)
    saved = {"expanded": torch.zeros(1).expand(2**20, 2**20), "list": [1]}.get(fault, Trap())
    torch.save(saved, path, _use_new_zipfile_serialization=fault != "old trap")
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:100])
    if fault == "swollen":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("archive/data/0", bytes(17 << 20))
    for done in (cli("replay", RANK), cli("inspect", path)):
        assert (done.status, path.name in done.err) == (2, True)
    assert not Path("sprung").exists()


def test_a_name_selects_only_operators(cli, dump):
    x = torch.zeros(2)
    names = """Torch.save Torch.load Torch.from_file Aten.from_file Aten.save Tensor.apply_
        Tensor.set_ Tensor.__reduce_ex__ Torch.serialization.save Torch.os.mkdir os.mkdir
        Functional.torch Torch.manual_seed Torch.compile _C_ascend.swap_blocks_batch NPU.npu
        Aten.get_gradients Aten.max_pool2d_with_indices_backward Torch.combinations"""
    for name in names.split():
        dump.add(name, x, x, "sprung")
    done = cli("replay", dump.write(), "--json")
    assert all("is not an operator" in row["detail"] for row in done.json["operations"])
    assert (done.status, Path("sprung").exists()) == (1, False)


def test_absurd_sizes_are_not_run(cli, dump):
    x, many = torch.zeros(2), torch.tensor([2**34, 1])
    dump.add("Torch.full", x, (2**17, 2**17), 1.0)
    dump.add("Tensor.repeat", x, x, 2**33)
    dump.add("Torch.bincount", many, many)
    dump.add("Torch.bincount", many, x.long(), minlength=2**40)
    dump.add("Torch.masked_select", x, torch.zeros(2**13, 1), torch.zeros(2**13).bool())
    dump.add("Torch.repeat_interleave", x, x, many)
    rows = cli("replay", dump.write(), "--json").json["operations"]
    assert all("far more than the dump has" in row["detail"] for row in rows)


@pytest.mark.parametrize(
    "document",
    [
        [],
        {"task": "tensor", "data": []},
        {"task": "tensor", "framework": "mindspore", "data": {}},
        {"task": "tensor", "data": {SILU: 3}},
        {"task": "tensor", "data": {SILU: {"output": [{"type": "", "dtype": "", "shape": [-1]}]}}},
    ],
)
def test_a_malformed_dump_is_an_unreadable_file(cli, document):
    Path("dump.json").write_text(json.dumps(document))
    for done in (cli("replay", "."), cli("inspect", ".")):
        assert (done.status, "dump.json" in done.err) == (2, True)


def test_inspect_reads_a_devices_tensor(cli, dump):
    dump.add("Torch.abs", torch.tensor([[1.5, np.inf], [-2, 0]]).bfloat16())
    (row,) = cli("inspect", values_of("Torch.abs.0.forward"), "--json").json["tensors"]
    assert (row["dtype"], row["shape"], row["values"]) == ("bfloat16", [2, 2], [1.5, "inf", -2, 0])


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">f4").reshape(2, 3),
        np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        np.asfortranarray(np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)),
        np.zeros((0, 3)),
        np.array(2.5, np.float16),
    ],
)
def test_inspect_reads_npy(cli, array):
    np.save("x.npy", array)
    (row,) = cli("inspect", "x.npy", "--json").json["tensors"]
    assert (row["dtype"], row["shape"]) == (array.dtype.name, list(array.shape))
    assert row["values"] == array.astype(float).ravel().tolist()


def test_inspect_refuses_an_npy_without_plain_numbers(cli):
    np.save("pickled.npy", np.array([Trap()]))
    np.save("text.npy", np.array(["a"]))
    Path("empty.npy").touch()
    with open("huge.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**20)}
        np.lib.format.write_array_header_1_0(file, header)
    for name in ("pickled.npy", "text.npy", "empty.npy", "huge.npy"):
        done = cli("inspect", name)
        assert (done.status, name in done.err) == (2, True)
    assert not Path("sprung").exists()
