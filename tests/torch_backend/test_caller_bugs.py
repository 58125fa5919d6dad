"""Each bug of the gallery is caught with a message that leads to its fix; each twin is silent."""

import runpy
from pathlib import Path

import pytest

import sim_npu as npu

EXAMPLE = Path(__file__).parents[2] / "examples" / "caller_bugs.py"

REFUSED = {
    "lengths_on_the_device": r"seqlen: expected lengths on the host.*seqlen\.cpu\(\)",
    "lengths_stop_short_of_the_padding": "last entry of 3 for 4 rows.*cover padded rows",
    "one_key_length_too_few": "21 query lengths and 20 key lengths.*key length 0",
    "twenty_heads": "got 20. Pad .* to 32 heads",
    "too_many_tokens_to_preprocess": "at most 1024 tokens, got 1025. Split",
    "strided_key": r"key: expected a contiguous.*Call \.contiguous\(\)",
    "block_table_too_narrow": "length 129 and needs 2 pages.*Widen the block table",
    "side_stream_never_joined": r"has not joined.*mul_ at .*bugs.py.*107025.*wait_stream",
    "more_graphs_than_streams": "2048 graphs are alive.*fewer sizes",
}
FOUND = {
    "float16_ring_mask_of_ones": "float16 mask has 1.*hides with -10000",
    "token_slots_in_a_page_mode": "row 5 of page 0.*writes row 0.*use cache mode PA",
    "nz_page_read_as_nd": "written as NZ and is read as ND.*same mode",
    "slot_never_written": r"slot 1 in block 0\) is uninitialised.*caller_bugs.py.*Write every",
    "uninitialised_slot_list": "position 1 is uninitialised.*caller_bugs.py.*Fill it",
    "replay_after_a_buffer_was_replaced": "blockTable.*replaced after the capture.*copy new data",
    "update_overtakes_the_last_replay": "update at .*bugs.py.*replaces aten::add_ at .*bugs.py",
    "dropped_while_another_stream_reads": "exponential_ at .*bugs.py.*div at .*bugs.*record_stream",
    "pinned_buffer_refilled_too_soon": "host to device at .*bugs.py.*changed.*synchronize it",
    "download_read_too_soon": "tolist at .*bugs.py.*device to host at .*bugs.py.*Synchronize",
    "weak_reference_outlives_its_tensor": "add at .*bugs.py.*allocated at .*bugs.py.*dropped",
}


@pytest.fixture
def bugs(device):
    return runpy.run_path(str(EXAMPLE))["BUGS"]


def test_every_bug_is_tested(bugs):
    assert bugs.keys() == REFUSED.keys() | FOUND.keys()


@pytest.mark.parametrize(("name", "message"), (REFUSED | FOUND).items(), ids=[*REFUSED, *FOUND])
def test_the_bug_is_caught_and_its_twin_is_silent(name, message, bugs, device):
    bug, twin = bugs[name]
    twin()
    device.synchronize()
    assert not device.findings
    with pytest.raises(npu.LaunchError if name in REFUSED else npu.SanitizerError, match=message):
        bug()
