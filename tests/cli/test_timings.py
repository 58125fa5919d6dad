"""`sim-npu timings`, our own table of measurements, and which curve serves which chip."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.device.chips import chips, find_chip
from sim_npu.device.tasks import work
from sim_npu.device.timing import model as timing
from sim_npu.files.timings import read_timings

PUBLISHED = Path(__file__).parents[1] / "serving" / "timings.csv"
"""A few rows that others measured. Each names its source."""
VERSION_1 = PUBLISHED.with_name("curves_version_1.json")
"""What `--refit` wrote in that version for `slow("910B3")`."""
PROFILE = Path(__file__).parents[1] / "files" / "kernel_details.csv"
PRODUCT = work.matmul(16, 4096, 4096)
WORK = (
    *(PRODUCT, work.matmul(16, 4096, 4096, 1), work.collective("all_reduce", 8, 1 << 20)),
    work.attention("attention_prefill", 1, 512, 512, 8, 8, 128),
)


def table(*lines, header="kind,chip,op,m,n,k,microseconds"):
    Path("t.csv").write_text("\n".join([header, *lines]))
    return "t.csv"


def slow(chip, factor=10, heights=(1, 16, 256), op="mine"):
    """Rows by which `PRODUCT` takes 44.5 µs times `factor`."""
    return [
        f"matmul,{chip},{op},{m},{n},4096,{factor * (10 + n * 0.008 + m * n * 2.7e-5):.2f}"
        for m, n in itertools.product(heights, (1024, 4096, 8192))
    ]


def changed():
    """The microseconds of each estimate that is not the shipped one."""
    now, before = timing.current(), timing.shipped()
    return {
        (chip.name, demand): 1e6 * now.estimate(chip, demand).seconds
        for chip, demand in itertools.product(chips(), WORK)
        if now.estimate(chip, demand) != before.estimate(chip, demand)
    }


def test_estimates_are_near_published_times(cli):
    report = cli("timings", PUBLISHED, "--json").json
    rows = report["rows"]
    assert rows.pop()["predicted_microseconds"] is None  # A whole model.
    errors = sorted(abs(row["predicted_microseconds"] / row["microseconds"] - 1) for row in rows)
    assert errors[len(rows) // 2] < 0.2 and errors[len(rows) * 9 // 10] < 0.5
    assert [(each["type"], each["rows"]) for each in report["unused"]] == [("tpot", 1)]


def test_an_estimate_says_what_it_rests_on():
    model, a2, a3 = timing.shipped(), find_chip("A2"), find_chip("A3")
    usual, huge = work.matmul(64, 4096, 4096), work.matmul(1 << 20, 16384, 16384)
    cases = (a3, usual), (a2, usual), (find_chip("910_9372"), usual), (a3, huge)
    assert [model.estimate(*case).basis for case in cases] == ["measured", *["extrapolated"] * 3]
    assert model.estimate(a3, usual._replace(kind="")).basis == "bound"


def test_float32_borrows_the_16_bit_curve_at_a_quarter_of_its_rate():
    model, a3 = timing.shipped(), find_chip("A3")
    half, single = (model.estimate(a3, work.matmul(4096, 4096, 4096, size)) for size in (2, 4))
    assert (half.basis, single.basis) == ("measured", "extrapolated")
    assert single.seconds == pytest.approx(4 * half.seconds, rel=0.05)
    assert single.high / single.seconds == pytest.approx(1.5 * half.high / half.seconds)


@pytest.mark.parametrize(
    ("params", "basis"),
    [(ops.Linear(has_bias=False), "measured"), (ops.WeightQuantBatchMatmul(), "extrapolated")],
)
def test_a_trace_times_widened_weights_as_floats_and_never_as_measured(params, basis):
    sizes = {"k": 256, "n": 512} | {"m" if basis == "measured" else "rows": 16}
    with (device := npu.Device("A3")).trace() as trace:
        testing.launch(params, testing.make_inputs(params, **sizes), device)
    (totals,) = trace.summary().operators.values()
    assert totals.basis == basis and totals.estimated_seconds < 1e-5  # In int8 it takes 19 µs.


def test_a_trace_calls_only_the_measured_dtypes_of_pytorchs_products_measured():
    torch = pytest.importorskip("torch")
    npu.torch_backend.install(device := npu.Device("A3"))
    found = {}
    for dtype in (torch.bfloat16, torch.float32, torch.int8):
        x = torch.ones(256, 256, dtype=dtype).npu()
        with device.trace() as trace:
            (torch._int_mm if dtype == torch.int8 else torch.mm)(x, x)
        (found[dtype],) = trace.summary().operators.values()
    assert [each.basis for each in found.values()] == ["measured", "extrapolated", "measured"]
    assert found[torch.int8].estimated_seconds > 19e-6


def test_a_chips_own_shipped_curve_wins_whatever_its_op():
    model = timing.shipped()
    for own, other in itertools.product(model.shipped, repeat=2):
        demand = PRODUCT._replace(kind=own.kind, int8=own.int8)
        assert model.curve(demand, other.op, find_chip(own.chip)).chip == own.chip


def test_small_attention_is_no_quicker_than_any_that_was_published():
    tiny = work.attention("attention_prefill", 1, 16, 16, 1, 1, 64)
    seconds, low, high, _ = timing.shipped().estimate(find_chip("910B2"), tiny)
    assert low < seconds == pytest.approx(22e-6) and high > seconds


def test_a_refit_recovers_a_known_curve(cli):
    truth = replace(timing.shipped().curve(PRODUCT), fixed=4e-5, bytes_per_second=3e11)
    lines = ["kind;chip;m;n;k;microseconds"]
    for m, n, k in itertools.product((1, 256, 8192), (256, 8192), (512, 4096)):
        demand = work.matmul(m, k, n)
        lines.append(f"matmul;A3;{m};{n};{k};{1e6 * truth.seconds(*demand[:2], demand.parts)}")
    Path("mine.csv").write_text("\r\n".join(lines), "utf-16")
    assert cli("timings", "mine.csv", "--json").json["series"][0]["errors"][0] > 0.5
    report = cli("timings", "mine.csv", "--refit=mine.json", "--json").json
    assert report["series"][0]["held_out_errors"][1] < 0.1


def test_a_refitted_curve_serves_its_own_chip_and_no_other(cli, monkeypatch):
    rows = *slow("910B2"), *slow("A3", 3, (1, 16)), *slow("910_9382", 3, (256, 1024))
    assert cli("timings", table(*rows), "--refit=a.json").status == 0
    monkeypatch.setenv("SIM_NPU_TIMING", "a.json")
    want = {("Ascend910B2", PRODUCT): 445, ("Ascend910_9382", PRODUCT): 133}
    assert changed() == pytest.approx(want, rel=0.05)
    assert len(timing.current().refitted) == 2

    again = slow("910B2", 5, (1, 16), op="newer")
    assert cli("timings", table(*again), "--refit=a.json").status == 0
    assert changed() == pytest.approx(want | {("Ascend910B2", PRODUCT): 222}, rel=0.05)


def test_curves_of_version_1_keep_opening(cli, monkeypatch):
    monkeypatch.setenv("SIM_NPU_TIMING", str(VERSION_1))
    assert [curve.op for curve in timing.current().refitted] == ["mine"]
    assert changed() == pytest.approx({("Ascend910B3", PRODUCT): 445}, rel=0.05)
    Path("new.json").write_text(json.dumps({"version": 3, "curves": []}))
    monkeypatch.setenv("SIM_NPU_TIMING", "new.json")
    done = cli("timings", PUBLISHED)
    assert done.status == 2 and "it has version 3" in done.err


def test_a_profile_needs_its_chip(cli):
    done = cli("timings", PROFILE)
    assert done.status == 2 and "--chip=910B2" in done.err
    assert "Unknown chip" in cli("timings", PROFILE, "--chip=H100").err


def test_a_profile_is_compared_and_its_other_rows_are_counted(cli):
    report = cli("timings", PROFILE, "--chip=A3", "--json").json
    used = {"rows": 7, "microseconds": 1292, "share": 0.646}
    assert report["totals"] == {"rows": 11, "microseconds": 2000, "used": used}
    unused = [(each["type"], each["rows"], each["share"]) for each in report["unused"]]
    assert unused == [
        ("hcom_allReduce_", 1, 0.25),
        ("FlashAttentionScore", 1, 0.054),
        ("Abs", 2, 0.05),
    ]
    one = work.matmul(256, 128, 512)
    eight = one._replace(flops=8 * one.flops, bytes=8 * one.bytes)
    want = 1e6 * timing.shipped().estimate(find_chip("A3"), eight).seconds
    assert report["rows"][-1]["predicted_microseconds"] == pytest.approx(want)
    text = " ".join(cli("timings", PROFILE, "--chip=A3").out.split())
    assert "Used 7 of 11 rows, with 64.6% of the time." in text
    assert "m=16 n=6144 k=4096 3 52.0" in text and "no ranks 1 25.0% hcom_allReduce_ 1" in text


def test_all_of_a_profiles_products_make_one_curve(cli, monkeypatch):
    pytest.importorskip("matplotlib")
    done = cli("timings", PROFILE, "--chip=910B4", "--refit=r.json", "--plot=p.svg")
    assert "Refitted matmul on Ascend910B4 to 4 rows." in done.out and Path("p.svg").stat().st_size
    monkeypatch.setenv("SIM_NPU_TIMING", "r.json")
    assert list(changed()) == [("Ascend910B4", PRODUCT)]


def test_large_products_leave_small_ones_near_the_shipped_estimate(cli, monkeypatch):
    def shipped(m, k, n):
        return 1e6 * timing.shipped().estimate(find_chip("910B2"), work.matmul(m, k, n)).seconds

    rows = (f"matmul,910B2,,8192,{n},4096,{shipped(8192, 4096, n)}" for n in (4096, 8192, 12288))
    cli("timings", table(*rows), "--refit=r.json")
    monkeypatch.setenv("SIM_NPU_TIMING", "r.json")
    assert changed()["Ascend910B2", PRODUCT] == pytest.approx(shipped(16, 4096, 4096), rel=0.05)

    noise = {1024: 0.8, 4096: 0.97, 8192: 1.02, 12288: 1.0}  # As in any real profile.
    rows = (f"matmul,910B2,,4096,{n},4096,{x * shipped(4096, 4096, n)}" for n, x in noise.items())
    cli("timings", table(*rows), "--refit=r.json")
    assert changed()["Ascend910B2", PRODUCT] == pytest.approx(shipped(16, 4096, 4096), rel=0.15)


def test_a_refit_never_overwrites_the_table_in_a_folder(cli):
    Path(PROFILE.name).write_bytes(PROFILE.read_bytes())
    assert cli("timings", ".", "--chip=A3", f"--refit={PROFILE.name}").status == 2
    assert Path(PROFILE.name).read_bytes() == PROFILE.read_bytes()


def test_each_dtype_is_taken_for_what_it_is(cli):
    alike = [
        ("", "half", "FP16", "DT_BF16", "torch.bfloat16"),
        ("int8", "INT8", "W8A8"),
        ("FLOAT", "float32"),
        ("int4", "W4A8"),
        ("w8a16",),
        ("fp8", "FLOAT8_E4M3FN", "int32"),
    ]
    lines = [f"matmul,A3,{dtype},16,4096,7168,300" for each in alike for dtype in each]
    path = table(*lines, header="kind,chip,dtype,m,n,k,microseconds")
    report = cli("timings", path, "--refit=r.json", "--json").json
    assert [(each["int8"], each["rows"]) for each in report["refitted"]] == [(False, 5), (True, 3)]
    rows = iter(cli("timings", path, "--json").json["rows"])
    found = [
        {(x["predicted_microseconds"], x["basis"]) for x in itertools.islice(rows, len(each))}
        for each in alike
    ]
    times, bases = zip(*(only for (only,) in found), strict=True)
    assert len(set(times)) == len(alike)
    assert bases == ("measured", "measured", *["extrapolated"] * 3, None)


def test_each_row_without_an_estimate_has_its_reason(cli):
    lines = "matmul,H100,,1,,,1", "matmul,A3,,1,,,3", "indexer,A3,int8,1,1,1,6"
    header = "kind,chip,dtype,batch,kv_len,heads,microseconds,head_dim"
    done = cli("timings", table(*(f"{x},64" for x in lines), header=header), "--json")
    assert done.status == 1
    assert [(each["reason"], each["share"]) for each in done.json["unused"]] == [
        ("the model lacks this work in int8", 0.6),
        ("no m or n or k is given", 0.3),
        ("no chip is called 'H100'", 0.1),
    ]


def test_the_flag_names_the_chip_of_our_table_but_never_contradicts_it(cli):
    path = table("matmul,1,1,1", header="kind,m,n,k")
    assert "--chip" in cli("timings", path).err
    assert cli("timings", path, "--chip=A3", "--json").json["rows"][0]["chip"] == "Ascend910_9382"
    assert cli("timings", table(*slow("A3")), "--chip=910_9382").status == 0
    assert "line 2: the chip is 'A3' here" in cli("timings", "t.csv", "--chip=910B2").err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a,b\n1,2", "header"),
        ("kind,chip", "no rows"),
        ("kind,chip,m\nmatmul,A3,-1", "line 2.*m to"),
        ("kind,chip\nx", "cells"),
        ("kind,chip,dtype\nmatmul,A3,int9", "line 2: unknown dtype 'int9'. Use one of: float16"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, text, said):
    (path := tmp_path / "bad.csv").write_text(text)
    with pytest.raises(ValueError, match=said):
        read_timings(path)


def test_a_table_may_have_a_title_and_any_delimiter(tmp_path):
    text = 'Our runs, May\n\nKind; Chip; KV Len; op\nmla_decode; A3\xa0(new); 512; "a;\nb"\n'
    (path := tmp_path / "t.csv").write_text(text)
    (row,) = read_timings(path).rows
    assert (row["chip"], row["kv_len"], row["op"]) == ("A3 (new)", 512, "a; b")
    path.write_text(text + "\nmatmul; A3; 1,5; x\n")
    with pytest.raises(ValueError, match="line 7: expected kv_len"):
        read_timings(path)
