"""The profiler's tables. `kernel_details.csv` is in their form, and its times are made up."""

import csv
import random
import tracemalloc
from pathlib import Path

import pytest

from sim_npu.files import profiles, timings
from sim_npu.files.measurements import SIZES
from sim_npu.files.timings import read_timings

SAMPLE = Path(__file__).with_name("kernel_details.csv")
HEADER = "Type", "Input Shapes", "Output Shapes", "Input Data Types", "Input Formats"
HALVES = "FLOAT16;FLOAT16"


@pytest.fixture
def kernel(tmp_path):
    """The row of a profile of one kernel, as its dtype and sizes, or why it has none."""

    def read(name, inputs, outputs, dtypes=HALVES, formats="ND;ND", result="ND"):
        with open(path := tmp_path / "one.csv", "w", newline="") as file:
            cells = name, f'"{inputs}"', f'"{outputs}"', dtypes, formats, result, 10
            csv.writer(file).writerows([(*HEADER, "Output Formats", "Duration(us)"), cells])
        _, rows, unused = read_timings(path, "A3")
        if unused:
            return unused[0].reason
        return {name: rows[0][name] for name in ("dtype", *SIZES) if rows[0][name]}

    return read


def test_repeats_are_gathered_and_every_kernel_is_accounted_for():
    _, rows, unused = read_timings(SAMPLE, "910b3")
    names = "op", "dtype", "batch", "m", "n", "k", "count", "microseconds", "total_microseconds"
    assert [tuple(row[name] for name in names) for row in rows] == [
        ("MatMulV3", "bfloat16", None, 2048, 12288, 4096, 1, 700, 700),
        ("MatMulV2", "bfloat16", None, 16, 6144, 4096, 3, 52, 502),
        ("QuantBatchMatmulV3", "int8", None, 64, 7168, 4096, 1, 40, 40),
        ("MatMulV2", "bfloat16", None, 16, 4096, 4096, 1, 30, 30),
        ("BatchMatMulV2", "bfloat16", 8, 256, 512, 128, 1, 20, 20),
    ]
    assert {row["chip"] for row in rows} == {"Ascend910B3"}
    assert [each[1:] for each in unused] == [
        ("FlashAttentionScore", 1, 108),
        ("Abs", 2, 100),
        ("hcom_allReduce_", 1, 500),
    ]


def test_any_product_is_recovered_however_its_operands_lie(kernel):
    rng = random.Random(0)

    def stored(batch, rows, columns, *, nz, width):
        blocks = [-(-columns // width), -(-rows // 16), 16, width] if nz else [rows, columns]
        return ",".join(map(str, [*batch, *blocks]))

    for _ in range(150):
        m, n, k = (rng.choice([1, 7, 16, 32, 100, 128, 4096]) for _ in "mnk")
        batch, shared = rng.choice([[], [3], [2, 5]]), rng.random() < 0.5
        dtype, width = rng.choice([("FLOAT16", 16), ("INT8", 32)])
        nz = [False, rng.random() < 0.5]
        rng.shuffle(nz)
        a, b = ([x, y] if rng.random() < 0.5 else [y, x] for x, y in ((m, k), (k, n)))
        left = stored(batch, *a, nz=nz[0], width=width)
        right = stored([] if shared else batch, *b, nz=nz[1], width=width)
        formats = ";".join("FRACTAL_NZ" if each else "FORMAT_ND" for each in nz)
        out = stored(batch, m, n, nz=False, width=0)
        got = kernel("BatchMatMulV3", f"{left};{right};{n}", out, f"{dtype};{dtype}", formats)
        count = {0: 1, 1: 3, 2: 10}[len(batch)]
        want = {"m": m * count} if shared or not batch else {"batch": count, "m": m}
        assert got == want | {"dtype": dtype.lower(), "n": n, "k": k}, (left, right)


def test_a_product_that_is_all_blocks_has_its_padded_sizes(kernel):
    shapes, nz = ("MatMul", "4,2,16,16;3,4,16,16", "3,2,16,16"), "FRACTAL_NZ"
    got = kernel(*shapes, HALVES, f"{nz};{nz}", nz)
    assert got == {"dtype": "float16", "m": 32, "n": 48, "k": 64}
    assert "no formats" in kernel("MatMul", "2,2,16,16;2,2,16,16", "2,2,16,16", HALVES, "", "")


@pytest.mark.parametrize("left", ["5,8,128", "8,5,128"])
def test_a_product_whose_result_is_permuted(kernel, left):
    got = kernel("TransposeBatchMatMul", f"{left};8,128,512", "5,8,512")
    assert got == {"dtype": "float16", "batch": 8, "m": 5, "n": 512, "k": 128}


@pytest.mark.parametrize(
    ("dtypes", "name"),
    [
        ("FLOAT;FLOAT", "float32"),
        ("DT_BF16;INT8;DT_BF16", "w8a16"),
        ("FLOAT16;DT_INT4", "w4a16"),
        ("INT8;INT4", "w4a8"),
        ("FLOAT8_E4M3FN;FLOAT8_E5M2", "float8"),
    ],
)
def test_both_operands_settle_the_dtype(kernel, dtypes, name):
    assert kernel("WeightQuantBatchMatmulV2", "4,8;8,2", "4,2", dtypes)["dtype"] == name


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (("MatMul", "4,8;8,2", "4,2", "FLOAT4;FLOAT4"), "FLOAT4 by FLOAT4"),
        (("MatMul", "4,8;8,2", "4,2", "INT8;INT32"), "INT8 by INT32"),
        (("MatMul", "4,8;8,2", "4,2", "N/A"), "N/A by N/A"),
        (("MatMul", "4,8;9,2", "4,2"), "not those of a product"),
        (("MatMul", "4,8", "4,2"), "not those of a product"),
        (("MatMul", "4,8;8,2", "4.2"), "unreadable"),
        (("MatMul", "-1,8;8,2", "-1,2"), "dynamic"),
        (("MatMul", "0,8;8,2", "0,2"), "empty"),
        (("BatchMatMul", "2,4,8;4,8,2", "4,4,2"), "not those of a product"),
        (("MatMul", "N/A", "N/A"), "Level1"),
        (("N/A", "N/A", "N/A"), "Level1"),
        (("MatmulAllReduce", "4,8;8,2", "4,2"), "communicates"),
        (("GroupedMatmul", "4,8;3,8,2", "4,2"), "experts' loads"),
        (("FlashAttentionScoreGrad", "1,1,4,8;1,1,4,8;1,1,4,8", "1,1,4,8"), "no curve"),
        (("FlashAttentionScore", "9,4,8;9,4,8;9,4,8", "9,4,8;9,4,8;;9,4,8"), "layout"),
        (("FlashAttentionScore", "4,4,16;4,8,16;4,8,16;;;;4,8", "4,2,4,8"), "mask"),
        (("FlashAttentionScore", "1,2,4,192;1,2,4,192;1,2,4,128", "1,2,4,8"), "values"),
        (("PromptFlashAttention", "1,8,64,128;1,2,64,128;1,2,64,128", "1,8,64,128"), "layout"),
        (("IncreFlashAttention", "2,1,512;2,64,512;2,64,512", "2,1,512"), "layout"),
        (("FusedInferAttentionScore", "2,8,1,64;2,2,9,64;2,2,9,64;;;;2", "2,8,1,64"), "lengths"),
    ],
)
def test_what_the_shapes_leave_open_is_never_guessed(kernel, cells, said):
    assert said in kernel(*cells)


@pytest.mark.parametrize(
    ("query", "key"),
    [
        ("2,8,100,64", "2,4,300,64"),
        ("2,100,8,64", "2,300,4,64"),
        ("2,100,512", "2,300,256"),
        ("100,2,512", "300,2,256"),
    ],
)
def test_the_softmaxs_statistics_settle_the_layout(kernel, query, key):
    got = kernel("FlashAttentionScore", f"{query};{key};{key};;;;", f"2,8,100,8;2,8,100,8;;{query}")
    sizes = {"batch": 2, "q_len": 100, "kv_len": 300, "heads": 8, "kv_heads": 4, "head_dim": 64}
    assert got == sizes | {"dtype": "float16"}


def test_one_query_over_a_whole_cache_has_one_reading(kernel):
    got = kernel("IncreFlashAttention", "2,8,1,64;2,2,900,64;2,2,900,64;;", "2,8,1,64")
    assert (got["q_len"], got["kv_len"], got["heads"], got["kv_heads"]) == (1, 900, 8, 2)


def test_msprofs_table_and_a_spreadsheets_copy_read_the_same(tmp_path):
    header, *rows = csv.reader(SAMPLE.read_text().splitlines())
    header[2:7] = "Op Name", "OP Type", "Task Type", "Task Start Time(us)", "Task Duration(us)"
    rows[1][3] = "MATMULV2"
    with open(path := tmp_path / SAMPLE.name, "w", encoding="utf-16", newline="") as file:
        lines = [["Our run"], header, *([*x[:5], f"{x[5]}\t", *x[6:]] for x in rows), []]
        csv.writer(file, delimiter=";").writerows(lines)
    assert read_timings(path, "A3")[1:] == read_timings(SAMPLE, "A3")[1:]


def test_a_folder_stands_for_its_one_table(tmp_path):
    def add(name):
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_bytes(SAMPLE.read_bytes())
        return path

    with pytest.raises(ValueError, match="recorded on sim-npu has no measurements"):
        read_timings(tmp_path, "A3")
    path = add("a_ascend_pt/PROF_1/mindstudio_profiler_output/op_summary_20250101.csv")
    assert read_timings(tmp_path, "A3").path == path
    path = add("a_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv")
    assert read_timings(tmp_path, "A3").path == path
    add("b_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv")
    with pytest.raises(ValueError, match=r"holds 2 tables.*Name one"):
        read_timings(tmp_path, "A3")


@pytest.mark.parametrize(
    ("last", "said"),
    [
        (b"1,11,Abs11,Abs,AI_CO\n1,12", "line 13: expected 13 cells"),
        (b'1,11,A,Abs,AI_CORE,0,"1,5",,,,,,', r"line 13: expected Duration\(us\).*decimal point"),
        (b"Total,,,,,,2000,,,,,,", "line 13: .*totals"),
        (b"\n" * 9000 + b"caf\xe9", "line 9013: this is not UTF-8"),
    ],
    ids=["cut", "comma", "total", "legacy"],
)
def test_a_damaged_profile_names_the_line(tmp_path, last, said):
    (path := tmp_path / "bad.csv").write_bytes(SAMPLE.read_bytes() + last)
    with pytest.raises(ValueError, match=said):
        read_timings(path, "A3")


def test_a_last_line_that_is_cut_anywhere_is_counted_and_spoils_nothing(tmp_path):
    line, whole = SAMPLE.read_text().splitlines()[1], read_timings(SAMPLE, "A3")
    for end in range(1, line.rindex(",") + 1):
        (path := tmp_path / SAMPLE.name).write_text(SAMPLE.read_text() + line[:end])
        _, rows, (*unused, cut) = read_timings(path, "A3")
        assert (rows, unused) == whole[1:] and "cut short" in cut.reason and cut.rows == 1


def test_a_kernel_without_a_time_does_not_lower_the_median(tmp_path):
    (path := tmp_path / "t.csv").write_text(SAMPLE.read_text().replace(",400,", ",N/A,"))
    _, rows, unused = read_timings(path, "A3")
    assert (rows[1]["count"], rows[1]["microseconds"]) == (2, 51)
    assert unused[0] == ("it has no time", "MatMulV2", 1, 0)


def test_a_profile_is_streamed_within_limits(tmp_path, monkeypatch):
    header, first, *_ = SAMPLE.read_text().splitlines(keepends=True)
    (path := tmp_path / "t.csv").write_text(header + first.replace("V20", "x" * 2000) * 2000)
    tracemalloc.start()
    try:
        assert read_timings(path, "A3").rows[0]["count"] == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(timings, "MOST_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="at most 1,048,576 bytes"):
        read_timings(path, "A3")
    monkeypatch.setattr(profiles, "MOST_ROWS", 3)
    with pytest.raises(ValueError, match="at most 3 shapes"):
        read_timings(SAMPLE, "A3")
