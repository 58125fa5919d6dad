"""`torch_npu.profiler` and `torch.npu.mstx`."""

import importlib
import json
import os
import random
import re
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")

VIEW = "ASCEND_PROFILER_OUTPUT/trace_view.json"


@pytest.fixture
def P(device):
    return importlib.import_module("torch_npu.profiler")


@pytest.fixture
def x(device):
    return torch.ones(4, 4, device="npu")


def load(path):
    """The events, each with its track's name."""
    events = json.loads(path.read_text(), parse_constant=pytest.fail)["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return [event | {"track": tracks[event["tid"]]} for event in events if event["ph"] != "M"]


def names(events, kind):
    return [event["name"] for event in events if event["cat"] == kind and event["ph"] != "E"]


@pytest.fixture
def recorded(P, tmp_path):
    def record(program, **options):
        with P.profile(**options) as profile:
            program()
        profile.export_chrome_trace(path := tmp_path / "new" / "trace.json")
        return load(path)

    return record


def test_the_handler_writes_a_trace_that_says_what_it_is(P, x, tmp_path):
    config = P._ExperimentalConfig(
        export_type=[P.ExportType.Text, P.ExportType.Db],
        profiler_level=P.ProfilerLevel.Level1,
        aic_metrics=P.AiCMetrics.PipeUtilization,
        l2_cache=True,
    )
    handler = P.tensorboard_trace_handler(str(tmp_path / "a" / "b"), async_mode=True)
    with P.profile(on_trace_ready=handler, experimental_config=config) as profile:
        profile.add_metadata("model", "tiny")
        profile.add_metadata_json("sizes", "[1, 2]")
        with torch.profiler.record_function("mine"):
            torch.mm(x, x)
    (folder,) = (tmp_path / "a" / "b").iterdir()
    assert re.fullmatch(rf"{socket.gethostname()}_{os.getpid()}_\d{{17}}_ascend_pt", folder.name)
    assert not list(folder.rglob("*.csv")) and (folder / VIEW).with_name("analyse.done").exists()
    document, events = json.loads((folder / VIEW).read_text()), load(folder / VIEW)
    assert "nothing here was measured" in document["notice"]
    labelled = {e["pid"] for e in document["traceEvents"] if "estimates" in str(e["args"])}
    assert labelled == {e["pid"] for e in events} and len(labelled) == 2
    metadata = json.loads((folder / "profiler_metadata.json").read_text())
    assert document["metadata"] == metadata == {"model": "tiny", "sizes": [1, 2]}
    assert names(events, "estimate") == ["aten::mm (estimated)"]
    spans = [e for e in events if e["ph"] == "X"]
    assert [e["cat"] for e in spans] == ["user_annotation", "cpu_op", "launch"]
    _, call, launch = spans  # Two clocks have been brought together.
    assert call["ts"] - 1000 < launch["ts"] < call["ts"] + call["dur"] + 1000


@pytest.mark.parametrize("seed", range(6))
def test_only_scheduled_steps_are_recorded(P, x, tmp_path, seed):
    draw, steps = random.Random(seed).randrange, 11
    wait, warmup, active, repeat, skip = draw(3), draw(2), 1 + draw(3), draw(3), draw(3)
    starts = range(skip + wait + warmup, steps + 1, wait + warmup + active)[: repeat or None]
    want = [range(start, min(start + active, steps + 1)) for start in starts]
    with warnings.catch_warnings(action="ignore"):  # Of a schedule without warm-up.
        schedule = P.schedule(wait, active, warmup, repeat, skip)
    handler = P.tensorboard_trace_handler(tmp_path, worker_name="w")
    with P.profile(schedule=schedule, on_trace_ready=handler) as profile:
        for step in range(steps + 1):
            for _ in range(step):
                x.neg()
            if step < steps:
                profile.step()
    got = [load(path) for path in sorted(tmp_path.glob(f"w_*_ascend_pt/{VIEW}"))]
    assert len(got) == len(want)
    for events, cycle in zip(got, want, strict=True):
        assert names(events, "user_annotation") == [f"ProfilerStep#{step}" for step in cycle]
        assert names(events, "launch") == names(events, "cpu_op") == ["aten::neg"] * sum(cycle)


def test_activities_and_options_choose_the_events(P, x, recorded):
    def kinds(**options):
        return {event["cat"] for event in recorded(lambda: layer(x), **options)}

    layer, host, device = torch.nn.SiLU(), [P.ProfilerActivity.CPU], [P.ProfilerActivity.NPU]
    assert kinds(activities=host) == kinds(activities=[torch.profiler.ProfilerActivity.CPU])
    assert kinds(activities=host) == {"cpu_op"}
    assert kinds(activities=device) == {"launch", "estimate"}
    assert kinds(activities=device, profile_memory=True) == {"launch", "estimate", "memory"}
    events = recorded(lambda: layer(x), with_modules=True, record_shapes=True)
    assert names(events, "python_function") == ["nn.Module: SiLU_0"]
    assert [e["args"]["Input Dims"] for e in events if e["cat"] == "cpu_op"] == [[[4, 4]]]
    stacks = names(recorded(lambda: layer(x), with_stack=True), "python_function")
    assert any(name.endswith(": forward") for name in stacks)


def test_replays_and_all_devices_are_recorded(x, recorded):
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        x.neg_()
    npu.torch_backend.install(devices=2)
    try:
        events = recorded(
            lambda: (graph.replay(), torch.ones(1 << 20, device="npu:1")), profile_memory=True
        )
    finally:
        npu.torch_backend.install(devices=1)
    tracks = {e["name"]: e["track"] for e in events if e["cat"] in ("launch", "estimate")}
    assert {name: re.sub(r" \d+", "", track) for name, track in tracks.items()} == {
        "aten::neg_ (replay)": "stream",
        "aten::neg_ (replay) (estimated)": "estimated stream",
        "aten::fill_": "stream, npu:1",
        "aten::fill_ (estimated)": "estimated stream, npu:1",
    }
    large = {e["name"] for e in events if e["cat"] == "memory" and e["args"]["bytes"] >= 4 << 20}
    assert large == {"device memory, npu:1"} and "device memory" in names(events, "memory")


def test_analysis_can_come_later(P, x, tmp_path):
    profile = P.profile(on_trace_ready=P.tensorboard_trace_handler(tmp_path, analyse_flag=False))
    for _ in range(2):
        profile.start(), x.neg(), profile.stop(), profile.stop(), profile.step()
    first, second = sorted(tmp_path.iterdir())
    assert not list(tmp_path.glob("*/ASCEND_PROFILER_OUTPUT"))
    P.profiler.analyse(f"{first}/")
    assert names(load(first / VIEW), "launch") == ["aten::neg"] and not (second / VIEW).exists()
    P.profiler.analyse(str(tmp_path), max_process_number=4)
    assert names(load(second / VIEW), "launch") == ["aten::neg"]


def test_a_failing_block_is_saved_and_the_profiler_stops(P, x, tmp_path):
    with pytest.raises(KeyError), P.profile(on_trace_ready=P.tensorboard_trace_handler(tmp_path)):
        x.neg()
        raise KeyError
    assert names(load(*tmp_path.glob(f"*/{VIEW}")), "launch") == ["aten::neg"]
    assert not torch.autograd._profiler_enabled()


def test_a_handler_may_stop_the_profiler(P):
    profile = P.profile(
        schedule=lambda _: P.ProfilerAction.RECORD_AND_SAVE, on_trace_ready=P.profile.stop
    )
    profile.start()
    assert torch.autograd._profiler_enabled()
    profile.step()
    assert not torch.autograd._profiler_enabled()


def test_profiling_hides_no_race(P, x):
    with P.profile():
        x.neg_()
    with pytest.raises(npu.SanitizerError), torch.npu.Stream():
        x.neg_()


def marks(x):
    mstx, stream = torch.npu.mstx, torch.npu.current_stream()
    mstx().mark("here", domain="mine")
    number = mstx.range_start("product", stream)
    assert mstx.mstx_range("inner")(torch.mm)(x, x).shape == x.shape
    mstx.range_end(number)


def test_a_range_covers_its_work_in_both_times(P, x, recorded):
    early = torch.npu.mstx.range_start("begun before")
    config = P._ExperimentalConfig(mstx=True)
    events = recorded(
        lambda: (torch.npu.mstx.range_end(early), marks(x)), experimental_config=config
    )
    assert "begun before" not in names(events, "mark")
    at = {(e["name"], e["ph"]): e["ts"] for e in events if e["cat"] != "cpu_op"}
    assert at["here", "n"] < at["product", "b"] < at["inner", "b"] < at["aten::mm", "X"]
    assert at["aten::mm", "X"] < at["inner", "e"] < at["product", "e"]
    begin, end = (at["product (estimated)", phase] for phase in "be")
    assert begin <= at["aten::mm (estimated)", "B"] < end
    assert end == pytest.approx(at["aten::mm (estimated)", "E"], abs=0.01)


@pytest.mark.parametrize(
    ("options", "domains"),
    [
        ({}, set()),
        ({"msprof_tx": True}, {"mine", "default"}),
        ({"mstx": True, "mstx_domain_include": ["mine"]}, {"mine"}),
        ({"mstx": True, "mstx_domain_exclude": ["mine"]}, {"default"}),
    ],
)
def test_options_choose_the_marks_of_a_profile_and_a_trace_has_all(
    P, x, recorded, device, tmp_path, options, domains
):
    with device.trace(path := tmp_path / "all.json"):
        events = recorded(lambda: marks(x), experimental_config=P._ExperimentalConfig(**options))
    for each, want in (events, domains), (load(path), {"mine", "default"}):
        assert {e["args"]["domain"] for e in each if e["cat"] == "mark"} == want


def test_the_supported_values_are_accepted(P):
    assert P.profile(activities=P.supported_activities()).activities == set(P.ProfilerActivity)
    for level in P.supported_profiler_level():
        for metrics in P.supported_ai_core_metrics():
            config = P._ExperimentalConfig(level, metrics, export_type=P.supported_export_type())
            assert (config.profiler_level, config.aic_metrics) == (level, metrics)


MISTAKES = {
    "active: expected an integer from 1": lambda P: P.schedule(wait=0, active=0),
    "wait: expected an integer from 0": lambda P: P.schedule(wait=0.5, active=1),
    "activities: expected a list": lambda P: P.profile(activities=P.ProfilerActivity.NPU),
    "activities: expected one of": lambda P: P.profile(activities=["GPU"]),
    "with_stack: expected True or False": lambda P: P.profile(with_stack="no"),
    "on_trace_ready: expected a function": lambda P: P.profile(on_trace_ready="folder"),
    "experimental_config: expected an": lambda P: P.profile(experimental_config={}),
    "schedule: expected a ProfilerAction": lambda P: (
        P.profile(schedule=lambda _: 2).__enter__().stop()
    ),
    "profiler_level: expected one of": lambda P: P._ExperimentalConfig(profiler_level=1),
    "aic_metrics: expected one of": lambda P: P._ExperimentalConfig(aic_metrics="all"),
    "l2_cache: expected True or False": lambda P: P._ExperimentalConfig(l2_cache="on"),
    "export_type: expected one of": lambda P: P._ExperimentalConfig(export_type="csv"),
    "host_sys: expected one of": lambda P: P._ExperimentalConfig(host_sys=["gpu"]),
    "threshold: expected None": lambda P: P._ExperimentalConfig(gc_detect_threshold=-1),
    "include: expected a list": lambda P: P._ExperimentalConfig(mstx_domain_include="mine"),
    "dir_name: expected a folder": lambda P: P.tensorboard_trace_handler(f"{__file__}/below"),
    "worker_name: expected a name": lambda P: P.tensorboard_trace_handler(worker_name="../w"),
    "at most 226 bytes": lambda P: P.tensorboard_trace_handler(worker_name="w" * 227),
    "value: expected a string,": lambda P: P.profile().add_metadata("steps", 3),
    "value: expected a string of JSON": lambda P: P.profile().add_metadata_json("loss", "NaN"),
    "profiler_path: expected a folder": lambda P: P.profiler.analyse("missing_ascend_pt"),
    "message: expected a string": lambda _: torch.npu.mstx.mark(""),
    "stream: expected a torch.npu.Stream": lambda _: torch.npu.mstx.range_start("step", 0),
    "range_id: expected an open range": lambda _: torch.npu.mstx.range_end(-1),
    "domain: expected the range's own": lambda _: torch.npu.mstx.range_end(
        torch.npu.mstx.range_start("step", domain="mine")
    ),
}


@pytest.fixture
def warned(device):
    """Gives the one warning since the last call, in the default mode."""
    device.sanitizer.mode = "raise"

    def take():
        (found,) = device.findings
        device.sanitizer.clear()
        assert (found.rule, found.severity) == ("profiler.ignored", "warning")
        return str(found)

    return take


@pytest.mark.parametrize("words", MISTAKES)
def test_a_bad_value_draws_a_warning_with_its_line(P, warned, words):
    MISTAKES[words](P)
    assert re.search(rf"test_profiler\.py:\d+: .*{words}", warned())


def test_defaults_take_the_place_of_bad_values(P, x, warned, tmp_path):
    def program():
        mstx = torch.npu.mstx
        mstx.range_end(mstx.range_start(None))
        mstx.mstx_range("")(x.neg)()
        mstx.mark("kept")

    with P.profile(
        activities=["GPU"],
        schedule=P.schedule(wait=-1, active=0, warmup=1),
        on_trace_ready=P.tensorboard_trace_handler(tmp_path, "../w", analyse_flag="no"),
        experimental_config=P._ExperimentalConfig(mstx=True, mstx_domain_include="mine"),
        with_stack="no",
    ) as profile:
        profile.step(), program(), profile.add_metadata("steps", 3)
    events = load(*tmp_path.glob(f"{socket.gethostname()}_*/{VIEW}"))
    assert names(events, "launch") == names(events, "cpu_op") == ["aten::neg"]
    assert names(events, "mark") == ["kept"] and not names(events, "python_function")
    with P.profile(on_trace_ready=P.tensorboard_trace_handler(f"{__file__}/below")) as profile:
        pass
    profile.export_chrome_trace(tmp_path)
    assert len([*tmp_path.iterdir()]) == 1


def test_calls_out_of_turn_are_ignored_and_leave_it_usable(P, x, recorded, warned, tmp_path):
    P.profile().export_chrome_trace(early := tmp_path / "early.json")
    assert "no recording has ended" in warned() and not early.exists()
    with P.profile() as profile:
        with P.profile():
            assert re.search(r"started at .*test_profiler.* still running", warned())
        with ThreadPoolExecutor() as pool, pytest.raises(npu.UnsupportedError, match="thread"):
            pool.submit(profile.stop).result()
    with torch.profiler.profile():
        events = recorded(x.neg)
        assert "PyTorch's own profiler is running" in warned()
        assert names(events, "launch") and not names(events, "cpu_op")
    assert names(recorded(x.neg), "cpu_op") == ["aten::neg"]


def test_what_is_not_modelled_says_so(P, tmp_path):
    (tmp_path / "real_ascend_pt" / "PROF_000001").mkdir(parents=True)
    for words, call in {
        "not recorded by sim-npu": lambda: P.profiler.analyse(tmp_path),
        "database": lambda: P._ExperimentalConfig(export_type=P.ExportType.Db),
        "export_stacks": lambda: P.profile().export_stacks("stacks.txt"),
        "export_memory_timeline": lambda: P.profile().export_memory_timeline("memory.html"),
    }.items():
        with pytest.raises(npu.UnsupportedError, match=words):
            call()
