"""`run --dump`, `replay` and `inspect`, and dumps in case tables."""

import json
import re
import shutil
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.files.case_table import read_table
from sim_npu.testing.cases import Options, judge
from sim_npu.testing.cases.tensors import CaseTensors

MLA = npu.ops.MultiLatentAttention(head_num=16, kv_head_num=1, qk_scale=0.07, cache_mode=1)
NODE = "0_Decoder_layer/{}_MultiLatentAttentionOperation"


def only(pattern):
    (path,) = Path().rglob(pattern)
    return path


def alter(path, index, by=1):
    tensor = npu.load_dump(path)
    tensor.host[index] += by
    npu.save_dump(path, tensor)


def by_hand(folder, lengths, stage="after"):
    """A folder as hardware leaves it: old names, no lengths, and the float64 reference's output."""
    inputs = npu.testing.make_inputs(MLA, dtype="float16", lengths=lengths)
    (output,) = npu.testing.reference(MLA, inputs)
    files = {f"{stage}/intensor{i}": array for i, array in enumerate(list(inputs.values())[:5])}
    files["after/outtensor0"] = output.astype(np.float16)
    files["0_MLAKernel/after/outtensor0"] = np.zeros(1, np.float16)
    for name, array in files.items():
        size, code = array.nbytes, {"float16": 1, "int32": 3}[array.dtype.name]
        header = (
            f"$Version=1.0\n$Object.Count=1\n$Object.Length={size}\nformat=2\ndtype={code}\n"
            f"dims={','.join(map(str, array.shape))}\n$Object.data=0,{size}\n$End=1\n"
        )
        (path := Path(folder, f"{name}.bin")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(header.encode() + array.tobytes())
    Path(folder, "op_param.json").write_text(json.dumps(MLA.to_json()))
    return Path(folder)


@pytest.mark.parametrize("operator", npu.ops.operators(), ids=lambda operator: operator.__name__)
def test_a_dumped_run_replays_clean(cli, operator):
    done = cli("run", f"--op={operator.__name__}", "--dump=d", "--repeats=1", "--nocheck")
    assert done.status == 0, done.err
    done = cli("replay", "d", "--json")
    assert [row["verdict"] for row in done.json["operations"]] == ["match"], done.out
    assert any(output["size"] for output in done.json["operations"][0]["outputs"])


def test_an_altered_value_is_pointed_at_and_earlier_dumps_survive(cli):
    for _ in range(2):
        cli("run", "--heads=16", "--lengths=300,129", "--dump=d", "--repeats=1", "--nocheck")
    alter(only("1/*/after/outtensor0_attenOut.bin"), (1, 7, 300))
    done = cli("replay", "d", "--plot=errors.png")
    assert done.status == 1
    assert "1 match, 1 diverged" in done.out
    assert "attenOut at token 1, head 7, channel 300" in done.out
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")


def test_a_cache_is_saved_before_its_write_and_only_written_rows_count(cli):
    params = npu.ops.ReshapeAndCache()
    inputs, device = npu.testing.make_inputs(params, dtype="float16"), npu.Device()
    inputs["keyCache"][:] = 0
    with npu.dump_launches(device, "d"):
        cache = npu.testing.launch(params, inputs, device)[0]
    assert not npu.load_dump(only("intensor2_*")).numpy().any()
    written, spare = (tuple(np.argwhere(cache.any((2, 3)) == side)[-1]) for side in (True, False))
    alter(only("outtensor0_*"), (*spare, 0, 3))
    assert cli("replay", "d").status == 0
    alter(only("outtensor0_*"), (*written, 0, 3))
    failure = cli("replay", "d", "--json").json["first_failure"]
    assert failure["outputs"][0]["index"] == [*written, 0, 3]


def test_a_hardware_dump(cli):
    process = Path("msit_dump_20250101_120000/tensors/0_4242")
    by_hand(process / "2" / NODE.format(10), [300, 129], "before")
    last = by_hand(process / "10" / NODE.format(2), [301, 130])
    (process / "2/0_Decoder_layer/9_MysteryOperation/after").mkdir(parents=True)
    (process / "2/0_Decoder_layer/after").mkdir()
    done = cli("replay", ".")
    assert done.status == 2
    asked = re.findall(r"--host (\S+)N,N,\.\.\.", done.err)
    flags = [f"--host={a}{b}" for a, b in zip(asked, ("300,129", "301,130"), strict=True)]
    rows = cli("replay", ".", *flags, "--json").json["operations"]
    assert [row["verdict"] for row in rows] == ["skipped", "match", "match"]
    run = "--host=10:context_lens=301,130"
    done = cli("replay", process, run, "--host=contextLens=300,129")
    assert done.status == 1 and done.out.endswith("1 skipped, 2 match.\n")
    assert cli("replay", process, run, "--host=contextLens=300,129", "--accept=skipped").status == 0
    assert "Check contextLens" in cli("replay", process, "--host=contextLens=300,129").out
    for level in (last.parent.parent, last.parent, last, last / "after"):
        assert "1 match." in cli("replay", level, run).out
    assert "no operation that it covers" in cli("replay", last, run, "--host=lens=1").err
    assert "int32" in cli("replay", last, "--host=contextLens=1,x").err
    (last / "op_param.json").unlink()
    done = cli("replay", last, run)
    assert (done.status, "--param '0_4242/10/" in done.err) == (2, True)
    param = f"--param=MultiLatentAttention:{json.dumps(MLA.to_json())}"
    assert "1 match." in cli("replay", last, run, param).out


def test_unwritten_rows_are_ignored_and_findings_shown(cli):
    folder = by_hand("0_MultiLatentAttentionOperation", [300, 129])
    alter(folder / "after/outtensor0.bin", 1, np.nan)
    done = cli("replay", folder, "--host=contextLens=300,0", "--json")
    assert (done.status, done.json["operations"][0]["outputs"][0]["unwritten"]) == (0, 16 * 512)
    alter(folder / "after/intensor4.bin", (0, 0), 1000)
    done = cli("replay", folder, "--host=contextLens=300,129", "--json")
    assert (done.status, done.json["first_failure"]["verdict"]) == (1, "undefined")
    assert done.json["first_failure"]["findings"][0]["severity"] == "error"


@pytest.mark.parametrize("name", ["after", "after/intensor0.bin", "op_param.json", "0_MLAKernel"])
def test_links_may_not_leave_the_dump(cli, name):
    inside = by_hand("d/0_MultiLatentAttentionOperation", [3]) / name
    inside.symlink_to(Path(shutil.move(inside, "outside")).resolve())
    done = cli("replay", "d", "--host=contextLens=3")
    assert (done.status, "leads out of the dump folder" in done.err) == (2, True)


def test_inspect(cli):
    array = np.array([[3, np.nan], [-4, np.inf]], np.float16)
    npu.save_dump("t.bin", npu.host_tensor(array))
    np.savez("t.npz", t=array)
    statistics = {"min": -4, "max": 3, "mean": -0.5, "l2norm": 5, "nan": 1, "inf": 1}
    for name in ("t.bin", "t.npz"):
        (row,) = cli("inspect", name, "--values=3", "--json").json["tensors"]
        assert (row["dtype"], row["shape"], row["values"]) == ("float16", [2, 2], [3, "nan", -4])
        assert row["statistics"] == statistics
    assert "t.bin: float16 nd [2, 2], 8 B" in cli("inspect", "t.bin").out
    assert cli("inspect", "t.txt").status == 2


def test_a_case_takes_descriptors_and_data_from_dumps(tmp_path):
    by_hand(tmp_path, [300, 129])
    npu.save_dump(tmp_path / "lengths.bin", npu.host_tensor([300, 129]))
    row = read_table(resources.files("sim_npu.configs") / "cases" / "mla.csv")[0]
    files = ";".join([*(f"after/intensor{i}.bin" for i in range(5)), "lengths.bin"])
    cells = {"InTensorFile": files, "InShape": "", "TestType": "Generalization"}
    cells |= {"OpParam": json.dumps(MLA.to_json())}
    row, device = replace(row, path=tmp_path / "t.csv", cells=row.cells | cells), npu.Device()
    case = CaseTensors(row, npu.Operation(MLA, device), seed=0, ignore_files=False)
    assert case.draw("contextLens").tolist() == [300, 129]
    result = judge(row, device, Options())
    assert (result.verdict, len(result.comparisons)) == ("pass", 1), result.detail
    (tmp_path / "lengths.bin").write_bytes(b"$Version")
    assert judge(row, device, Options()).verdict == "malformed"


def test_a_long_flag_stays_apart_from_its_help(cli):
    assert "--ignore_tensor_files  Generate" in cli("cases", "--help").out
