"""One hazard has one verdict, whichever kind of launch it comes through.

Every launch here does the same thing: it copies the rows of `source` to `target`. Each test has a
mistake and its fix, and the fixed program must give the right numbers with no error.
"""

import contextlib
import importlib.util
import traceback

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
dist = torch.distributed
VALUES = [[0, 1, 2, 3], [1, 2, 3, 0], [2, 3, 0, 1], [3, 0, 1, 2]]

if HAS_TRITON := importlib.util.find_spec("triton") is not None:
    import triton
    import triton.language as tl

    @triton.jit
    def move(source, target, rows):
        row, lanes = tl.program_id(0), tl.arange(0, 4)
        tl.store(target + 4 * tl.load(rows + row) + lanes, tl.load(source + 4 * row + lanes))


def operator(source, target, rows):
    torch.mul(source, 1, out=target)


def indexing(source, target, rows):
    target[rows] = source


def call(source, target, rows):
    torch.ops.npu.npu_scatter_nd_update_(target, rows[:, None], source)


def kernel(source, target, rows):
    move[(4,)](source, target, rows)


def collective(source, target, rows):
    dist.all_gather_single(target, source)


def copy(source, target, rows):
    target.copy_(source)


LAUNCHES = [operator, indexing, call, kernel, collective, copy]


def through(*launches):
    return pytest.mark.parametrize("launch", launches or LAUNCHES, indirect=True)


both_ways = pytest.mark.parametrize("fixed", [False, True], ids=["wrong", "fixed"])


@pytest.fixture(autouse=True)
def device(device):
    """Two devices in the default mode, where only errors raise."""
    yield npu.torch_backend.install(npu.Device(), devices=2)
    npu.torch_backend.install(npu.Device(), devices=1)


@pytest.fixture
def launch(request, device):
    """One kind of launch, which has run once, as a group's must before it is captured."""
    if request.param is kernel and not HAS_TRITON:
        pytest.skip("Triton is not installed.")
    if request.param is collective:
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    request.param(*operands())
    torch.npu.empty_cache()
    return request.param


def operands():
    """A source, a target and the rows, all ready for any stream."""
    arrays = VALUES, [[0] * 4] * 4, [0, 1, 2, 3]
    return [torch.tensor(each).npu() for each in arrays]


@contextlib.contextmanager
def verdict(kind, rule, unless=False, match=None):
    """Expects this error, naming a line of this file that was running when it was raised."""
    if unless:
        yield
        return
    with pytest.raises(npu.NpuError, match=match) as caught:
        yield
    error = caught.value
    assert isinstance(error, kind), error
    rules = {each.rule for each in error.findings} if kind is npu.SanitizerError else {error.rule}
    assert all(each.startswith(rule) for each in rules), error
    frames = [each for each in traceback.extract_tb(caught.tb) if each.filename == __file__]
    assert any(f"{__file__}:{frame.lineno}" in str(error) for frame in frames), error


def settled(tensor):
    torch.npu.synchronize()
    return tensor.tolist()


@both_ways
@through(operator, indexing, call, kernel, collective)
@pytest.mark.parametrize("stray", ["source", "target"])
def test_another_device(launch, stray, fixed):
    source, target, rows = operands()
    if not fixed:
        source, target = (source.npu(1), target) if stray == "source" else (source, target.npu(1))
    text = "Expected all tensors to be on the same device"
    with verdict(npu.LaunchError, "memory.other-device", fixed, text):
        launch(source, target, rows)
    assert target.tolist() == (VALUES if fixed else [[0] * 4] * 4)


def test_only_a_copy_may_cross_devices():
    source, target, rows = operands()
    copy(source.npu(1), target, rows)
    assert target.tolist() == VALUES


@both_ways
@through()
@pytest.mark.parametrize("earlier", ["writes the source", "reads the target", "writes the target"])
def test_a_race_with_earlier_work(launch, earlier, fixed):
    (source, target, rows), side = operands(), torch.npu.Stream()
    with side:
        tensor = source if "source" in earlier else target
        kept = tensor.mul_(1) if "writes" in earlier else tensor * 1
    if fixed:
        torch.npu.current_stream().wait_stream(side)
    with verdict(npu.SanitizerError, "stream.race", fixed):
        launch(source, target, rows)
        assert settled(target) == VALUES and kept.shape == (4, 4)


@both_ways
@through()
@pytest.mark.parametrize("later", ["writes the source", "reads the target", "writes the target"])
def test_a_race_with_later_work(launch, later, fixed):
    (source, target, rows), side = operands(), torch.npu.Stream()
    with side:
        launch(source, target, rows)
    if fixed:
        torch.npu.current_stream().wait_stream(side)
    tensor = source if "source" in later else target
    with verdict(npu.SanitizerError, "stream.race", fixed):
        result = tensor.mul_(1) if "writes" in later else tensor * 1
        assert settled(result) == VALUES


@through()
def test_two_streams_may_read_one_source(launch):
    source, target, rows = operands()
    with torch.npu.Stream():
        doubled = source * 2
    launch(source, target, rows)
    assert settled(target) == (doubled // 2).tolist() == VALUES


@both_ways
@through(operator, indexing, call, kernel, copy)
def test_reuse_of_memory_that_the_launch_still_reads(launch, fixed):
    (source, target, rows), side = operands(), torch.npu.Stream()
    with side:
        launch(source, target, rows)
    if fixed:
        source.record_stream(side)
    del source
    with verdict(npu.SanitizerError, "memory.reused-too-soon", fixed):
        new = rows + 1
        assert settled(target) == VALUES and new.tolist() == [1, 2, 3, 4]


@through(collective)
def test_a_collective_keeps_its_memory_from_reuse(launch):
    source, target, rows = operands()
    with torch.npu.Stream():
        launch(source, target, rows)
    del source
    new = rows + 1
    assert settled(target) == VALUES and new.tolist() == [1, 2, 3, 4]


@both_ways
@through()
def test_reuse_where_the_launch_writes_the_new_tensor(launch, fixed):
    (source, dropped, rows), side = operands(), torch.npu.Stream()
    with side:
        result = dropped + 7
    if fixed:
        dropped.record_stream(side)
    del dropped
    with verdict(npu.SanitizerError, "memory.reused-too-soon", fixed):
        target = torch.empty_like(source)
        launch(source, target, rows)
        assert settled(target) == VALUES and result.tolist() == [[7] * 4] * 4


@both_ways
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda x: x + 0, id="operator"),
        pytest.param(lambda x: torch.ops.npu.npu_fast_gelu(x), id="call"),
        pytest.param(lambda x: x.clone(), id="copy"),
        pytest.param(lambda x: x.cpu().npu(), id="upload"),
        pytest.param(lambda x: x.cpu().pin_memory().npu(non_blocking=True), id="queued upload"),
    ],
)
def test_reuse_where_the_new_tensor_is_a_result(make, fixed):
    x, dropped, side = torch.full((4,), 64.0).npu(), torch.ones(4).npu(), torch.npu.Stream()
    with side:
        result = dropped + 7
    if fixed:
        dropped.record_stream(side)
    del dropped
    with verdict(npu.SanitizerError, "memory.reused-too-soon", fixed):
        assert settled(make(x)) == [64] * 4 and result.tolist() == [8] * 4


@both_ways
@through(indexing, call, kernel)
def test_a_poisoned_index(launch, fixed):
    source, target, rows = operands()
    partly = torch.empty_like(rows)
    partly[: 3 + fixed] = rows[: 3 + fixed]
    with verdict(npu.SanitizerError, "memory.poisoned-index", fixed):
        launch(source, target, partly)
        assert settled(target) == VALUES


@both_ways
@through()
def test_poison_that_has_been_through_the_launch_is_used_as_an_index(launch, fixed):
    (source, target, rows), table = operands(), torch.tensor([5, 6, 7, 8]).npu()
    partly = torch.empty_like(source)
    partly[: 3 + fixed] = source[: 3 + fixed]
    launch(partly, target, rows)
    with verdict(npu.SanitizerError, "memory.poisoned-index", fixed):
        assert table[target[3]].tolist() == [8, 5, 6, 7]


@through()
def test_the_launch_initialises_what_it_writes(launch):
    (source, _, rows), table = operands(), torch.tensor([5, 6, 7, 8]).npu()
    launch(source, target := torch.empty_like(source), rows)
    assert table[target[3]].tolist() == [8, 5, 6, 7]


@both_ways
@through()
def test_a_capture_that_never_joins_its_side_stream(launch, fixed):
    (source, target, rows), side, graph = operands(), torch.npu.Stream(), torch.npu.NPUGraph()
    with verdict(npu.LaunchError, "capture.unjoined-stream", fixed), torch.npu.graph(graph):
        side.wait_stream(own := torch.npu.current_stream())
        with side:
            launch(source, target, rows)
        if fixed:
            own.wait_stream(side)
    assert not target.any()
    if fixed:
        graph.replay()
        assert target.tolist() == VALUES


@both_ways
@through()
def test_a_race_within_a_capture(launch, fixed):
    (source, target, rows), side, graph = operands(), torch.npu.Stream(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        side.wait_stream(own := torch.npu.current_stream())
        with side:
            launch(source, target, rows)
        if fixed:
            own.wait_stream(side)
        result = target * 1
        own.wait_stream(side)
    if fixed:
        graph.replay()
        assert result.tolist() == VALUES
    else:
        with pytest.raises(npu.SanitizerError, match=f"{__file__}.*{__file__}.*stream.race"):
            graph.replay()


def attend(lengths):
    query, pool = torch.ones(1, 16, 576).half(), torch.ones(1, 128, 1, 576).half()
    tensors = [part.contiguous().npu() for x in (query, pool) for part in x.split(512, -1)]
    tensors.append(torch.zeros(1, 1, dtype=torch.int32).npu())
    from torch_npu import atb

    return lambda: atb.npu_multi_head_latent_attention(*tensors, lengths, 16, 0.1, 1)


@both_ways
@pytest.mark.parametrize(
    ("launch", "waits"),
    [
        pytest.param(operator, lambda x: lambda: x.nonzero(), id="operator"),
        pytest.param(indexing, lambda x: lambda: x[x > 0], id="indexing"),
        pytest.param(call, attend, id="call"),
        pytest.param(collective, lambda x: lambda: dist.barrier(device_ids=[0]), id="collective"),
        pytest.param(copy, lambda x: lambda: x.cpu(), id="download"),
        pytest.param(copy, lambda x: lambda: x.copy_(x.new_ones(1, device="cpu")), id="upload"),
    ],
    indirect=["launch"],
)
def test_work_that_makes_the_host_wait_in_a_capture(launch, waits, fixed):
    """The device has one code for a wait and another for a blocking copy, so the rules differ."""
    (source, target, rows), graph = operands(), torch.npu.NPUGraph()
    wait = waits(torch.ones(1, dtype=torch.int32).npu())
    if fixed:
        wait()
    with verdict(npu.LaunchError, "capture.", fixed), torch.npu.graph(graph):
        launch(source, target, rows)
        if not fixed:
            wait()
    if fixed:
        graph.replay()
        assert target.tolist() == VALUES
