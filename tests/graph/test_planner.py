import pytest

from sim_npu import TensorDesc
from sim_npu.graph.planner import Step, allocate


def step(reads, **sizes):
    return Step("", list(reads), {name: TensorDesc("int8", (n,)) for name, n in sizes.items()})


def layout(steps, algorithm="first-fit"):
    plan = allocate(steps, algorithm)
    return [placement.offset for placement in plan.placements], plan.intermediate_bytes


def test_a_chain_reuses_the_first_block():
    chain = [step("", a=1000), step("a", b=3000), step("b", c=500), step("c")]
    assert layout(chain) == ([0, 1024, 0], 4096)
    assert layout(chain, "no-reuse") == ([0, 1024, 4096], 4608)
    assert [(p.first, p.last) for p in allocate(chain).placements] == [(0, 1), (1, 2), (2, 3)]


def test_the_allocators_differ_in_which_block_they_take_and_whether_whole():
    steps = [
        step("", a=2048, b=512, c=512, d=512),
        step("ac"),
        step("", e=512, f=1024),
        step("bdef"),
    ]
    assert layout(steps) == ([0, 2048, 2560, 3072, 0, 3584], 4608)
    assert layout(steps, "best-fit") == ([0, 2048, 2560, 3072, 2560, 0], 3584)
    assert layout(steps, "split-and-merge") == ([0, 2048, 2560, 3072, 0, 512], 3584)
    with pytest.raises(ValueError, match="best-fit"):
        layout(steps, "any")


def test_free_blocks_at_the_end_are_dropped_and_scratch_comes_on_top():
    plan = allocate([step("", a=512), step("", b=1024)._replace(scratch_bytes=1)])
    assert ([p.offset for p in plan.placements], plan.workspace_bytes) == ([0, 0], 512 + 1024)
