"""Linear attention's operators on random batches, their findings, and the padding that is none."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.tensor.shadow import Mark
from tests.cards import on_the_host
from tests.helpers import check, found


def typical(kind, **changes):
    return kind(**next(iter(kind.modes.values())) | changes)


FN, UPDATE = typical(ops.CausalConv1dFn), typical(ops.CausalConv1dUpdate)
CHUNKED, RECURRENT = typical(ops.ChunkGatedDeltaRuleFwd), typical(ops.RecurrentGatedDeltaRule)
OLDER, KDA = ops.RecurrentGatedDeltaRule(), typical(ops.RecurrentKda)
ACL_CHUNKED, ACL_RECURRENT = ops.AclChunkGatedDeltaRule(), ops.AclRecurrentGatedDeltaRule()


def name(value):
    return getattr(value, "name", None)


class Launch:
    """A sample, some of whose inputs are replaced. `None` leaves one out."""

    def __init__(self, params, sizes=None, sanitize="strict", **changes):
        self.params, self.device = params, npu.Device(sanitize=sanitize)
        arrays = testing.make_inputs(params, **sizes or {})
        arrays |= {n: np.int32(x) if isinstance(x, list) else x for n, x in changes.items()}
        self.arrays = {n: x for n, x in arrays.items() if x is not None}
        self.op = npu.Operation(params, self.device)
        tensors = testing.to_device(params, self.arrays, self.device)
        self.tensors = dict(zip(self.op.signature.slots, tensors, strict=False))

    def without(self, slot, *index):
        """Makes these elements of an input uninitialised, in value too if they are floats."""
        at = np.arange(self.arrays[slot].size).reshape(self.arrays[slot].shape)[index].ravel()
        values = self.arrays[slot].copy()
        values.flat[at] = values.flat[at] if values.dtype.kind in "ib" else np.nan
        self.tensors[slot] = self.device.tensor(values)
        self.tensors[slot].buffer.shadow.write(values.itemsize, at, Mark.POISON)
        return self

    def __call__(self):
        """Outputs start uninitialised, as a caller's would."""
        descs = self.op.infer_shape(self.tensors.values())
        pairs = zip(self.op.signature.outputs, descs, strict=True)
        out = [self.tensors.get(slot.in_place) or self.device.empty(desc) for slot, desc in pairs]
        return self.op(*self.tensors.values(), out=out)

    def unwritten(self):
        """Which elements of each output are. The others must match the reference."""
        outputs, expected = self(), testing.reference(self.params, self.arrays)
        masks = [poison(each) for each in outputs]
        got = [
            np.where(m, want, x.numpy())
            for m, want, x in zip(masks, expected, outputs, strict=True)
        ]
        for comparison in testing.compare_outputs(self.params, self.arrays, got, expected):
            assert comparison.passed, comparison
        return masks


def poison(tensor):
    marks = tensor.buffer.shadow.read(
        tensor.desc.dtype.numpy.itemsize, np.arange(tensor.desc.numel)
    )
    return (marks & Mark.POISON != 0).reshape(tensor.shape)


def rows(mask):
    return np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1)).tolist()


@pytest.mark.parametrize(
    "params", [FN, UPDATE, CHUNKED, RECURRENT, OLDER, KDA, ACL_CHUNKED, ACL_RECURRENT], ids=name
)
def test_random_batches_with_empty_requests(params):
    most = 60 if params in (FN, CHUNKED, ACL_CHUNKED) else 5
    for seed in range(4):
        lengths = np.random.default_rng(seed).integers(1, most, 4) * (np.arange(4) != seed)
        check(params, testing.make_inputs(params, seed=seed, lengths=lengths))


def test_a_long_prompt_with_many_heads_is_carried_across_tiles_and_threads():
    sizes = {"key_heads": 6, "heads": 12, "depth": 16, "width": 8}
    check(ACL_CHUNKED, testing.make_inputs(ACL_CHUNKED, lengths=[1030, 3], **sizes))
    check(FN, testing.make_inputs(FN, lengths=[1020, 9]))


def test_each_group_of_heads_has_its_own_gate_weights():
    params = typical(
        ops.ChunkKdaFwd, use_qk_l2norm_in_kernel=False, use_beta_sigmoid_in_kernel=False
    )
    check(
        params, testing.make_inputs(params, lengths=[9], key_heads=16, heads=16, depth=64, width=64)
    )


@on_the_host
def test_new_lengths_compile_nothing(compilations):
    def serve(*batches):
        for lengths in batches:
            for params in (FN, CHUNKED):
                testing.launch(params, testing.make_inputs(params, lengths=lengths))

    serve([3], [70])
    with compilations() as compiled:
        serve([1, 2], [65, 9, 30], [200])
    assert compiled == []


@pytest.mark.parametrize("taps", [2, 3])
def test_a_batch_axis_needs_no_offsets_and_slot_0_is_then_served(taps):
    for params, sizes in ((typical(ops.CausalConv1dFn, head_num=2), {}), (UPDATE, {"drafts": 0})):
        sizes |= {"lengths": [5] * 4, "taps": taps}
        x = testing.make_inputs(params, **sizes)["x"].reshape(4, 5, -1)
        launch = Launch(params, sizes, x=x, queryStartLoc=None, cacheIndices=None)
        assert not launch.unwritten()[0].any()


def test_rows_of_a_batch_are_requests_without_offsets():
    for params, lists in ((CHUNKED, ["chunkIndices"]), (KDA, ["ssmStateIndices"])):
        arrays = testing.make_inputs(params, lengths=[4, 4])
        for slot in ("query", "key", "value", "g", "beta"):
            axis = params.inputs[slot].axes.split().index("tokens")
            arrays[slot] = np.concatenate(np.split(arrays[slot], 2, axis))
        check(params, {n: x for n, x in arrays.items() if n not in ("cuSeqlens", *lists)})


def test_tokens_that_share_a_slot_leave_the_last_state_there():
    assert not Launch(OLDER, ssmStateIndices=[4, 4, 4, 2, 1, 1]).unwritten()[0].any()


def test_the_running_state_is_not_rounded_to_a_bfloat16_pool():
    wide = testing.make_inputs(RECURRENT)
    pool = wide["state"].astype(wide["query"].dtype)
    results = [
        testing.launch(RECURRENT, wide | {"state": pool.astype(x)}) for x in (pool.dtype, "f4")
    ]
    (out, state), (wide_out, wide_state) = results
    assert np.array_equal(out, wide_out) and np.array_equal(state, wide_state.astype(pool.dtype))


def test_kimi_leaves_a_zero_key_zero_and_normalises_a_tiny_one():
    arrays = testing.make_inputs(KDA)
    arrays["key"][0, 0], arrays["key"][0, 1] = 0, arrays["key"][0, 1] / 2**20
    check(KDA, arrays)


@pytest.mark.parametrize(
    ("params", "changes", "unwritten"),
    [
        (UPDATE, {"cacheIndices": [0, 1, 0, 2]}, [0, 1, 2, 4, 5]),
        (
            UPDATE,
            {"queryStartLoc": [0, 3, 4, 4, 4], "cacheIndices": [1, 2, -1, 2]},
            [4, 5, 6, 7, 8],
        ),
        (FN, {"queryStartLoc": [0, 56, 57, 58, 59], "cacheIndices": [1, -1, 0, 2]}, [56, 57, 59]),
        (OLDER, {"actualSeqLengths": [1, 3, 0, 1], "numAcceptedTokens": [2, 0, 1]}, [0, 5]),
        (
            RECURRENT,
            {
                "actualSeqLengths": [0, 1, 0, 2],
                "ssmStateIndices": [[1, -1, 2], [-1, 1, 99], [3, 4, 1]],
                "numAcceptedTokens": [3, -7, 1],
            },
            [3, 4, 5],
        ),
        (ACL_RECURRENT, {"actualSeqLengths": [0, 0, 0]}, [0, 1, 2, 3, 4, 5]),
        (ACL_CHUNKED, {"actualSeqLengths": [60, 0, 54]}, [114, 115]),
    ],
    ids=name,
)
def test_padding_is_no_finding_and_stays_unwritten(params, changes, unwritten):
    assert rows(Launch(params, **changes).unwritten()[0]) == unwritten


def test_what_padding_does_not_use_may_be_uninitialised():
    launch = Launch(RECURRENT, actualSeqLengths=[0, 3, 0, 0], numAcceptedTokens=[1, 1, 1])
    for slot in ("ssmStateIndices", "numAcceptedTokens"):
        launch.without(slot, slice(1, None))
    launch.without("value", slice(3, None)).without("state", launch.arrays["ssmStateIndices"][1:])
    assert rows(launch.unwritten()[0]) == [3, 4, 5]
    assert not Launch(CHUNKED, {"lengths": [5, 0]}).without("state", 1).unwritten()[0].any()


def test_a_new_prompt_does_not_read_its_slot_and_writes_only_its_history():
    pool = np.zeros((3, 5, 128), npu.DType.BF16.numpy)
    launch = Launch(FN, {"lengths": [1]}, convStates=pool, cacheIndices=[2])
    y, after = launch.without("convStates").unwritten()
    assert not y.any() and rows(~after) == [2] and rows(after[2]) == [3, 4]


SLOT, SHARED, COUNT = "state.slot-range", "state.shared-slot", "linear-attention.accepted-tokens"
LENGTHS = "linear-attention.lengths"


@pytest.mark.parametrize(
    ("params", "changes", "rule", "text"),
    [
        (FN, {"cacheIndices": [1, 6, 2, 3]}, SLOT, "request 1 has slot 6, .* 0 to 5"),
        (FN, {"cacheIndices": [1, -2, 2, 3]}, SLOT, "slot -2"),
        (UPDATE, {"cacheIndices": [1, -1, 2, 3]}, SLOT, "slot -1"),
        (UPDATE, {"cacheIndices": [1, 2, 3, 2]}, SHARED, "requests 1 and 3 both have slot 2"),
        (
            typical(ops.CausalConv1dFn, null_block_id=-1),
            {"cacheIndices": [0, 0, 1, 2]},
            SHARED,
            "0",
        ),
        (UPDATE, {"numAcceptedTokens": [1, 4, 1, 1]}, COUNT, "1 to 3 for request 1, got 4"),
        (UPDATE, {"numAcceptedTokens": [0, 1, 1, 1]}, COUNT, "got 0"),
        (FN, {"queryStartLoc": [0, 9, 8, 10, 60]}, LENGTHS, "request 1 runs from token 9 to 8"),
        (FN, {"queryStartLoc": [0, 1, 2, 3, 61]}, LENGTHS, "from 0 to 60"),
        (OLDER, {"actualSeqLengths": [0, 3, 4, 6]}, LENGTHS, "request 1 runs from token 3 to 7"),
        (OLDER, {"actualSeqLengths": [-1, 3, 1, 2]}, LENGTHS, "from token -1"),
        (OLDER, {"ssmStateIndices": [1, 2, 3, -1, 4, 5]}, SLOT, "request 1 has slot -1"),
        (OLDER, {"ssmStateIndices": [1, 2, 3, 4, 5, 2]}, SHARED, "requests 0 and 2"),
        (OLDER, {"numAcceptedTokens": [1, 2, 1]}, COUNT, "1 to 1 for request 1"),
        (RECURRENT, {"numAcceptedTokens": [1, 4, 1]}, COUNT, "1 to 3 for request 1"),
        (RECURRENT, {"actualSeqLengths": [0, 4, 1, 1]}, "state.missing-slot", "at most 3 tokens"),
        (
            RECURRENT,
            {"ssmStateIndices": [[1, 2, 3], [4, 5, 1], [6, 7, 8]], "numAcceptedTokens": [1, 3, 1]},
            SHARED,
            "requests 0 and 1 both have slot 1",
        ),
        (KDA, {"cuSeqlens": [1, 3, 4, 6]}, LENGTHS, "first offset to be 0"),
        (KDA, {"ssmStateIndices": [1, 2, 3, 4, 5]}, "state.missing-slot", "request 2"),
        (ACL_RECURRENT, {"actualSeqLengths": [3, -1, 2]}, LENGTHS, "request 1"),
        (ACL_CHUNKED, {"actualSeqLengths": [70, 2, 45]}, LENGTHS, "to 117"),
    ],
    ids=name,
)
def test_what_the_device_leaves_unchecked(params, changes, rule, text):
    with found(rule, match=text):
        Launch(params, **changes)()


def test_over_8_tokens_are_an_error_unless_the_newer_kernel_may_take_them():
    for params in (OLDER, KDA, ACL_RECURRENT):
        Launch(params, {"lengths": [8]})()
        with found("linear-attention.long-request", match="at most 8 tokens in request 0, got 9"):
            Launch(params, {"lengths": [9]})()
    launch = Launch(RECURRENT, {"lengths": [9]}, "raise")
    assert not launch.unwritten()[0].any()
    assert [each.rule for each in launch.device.findings] == ["linear-attention.untried-length"]


def test_a_state_that_was_never_written():
    with found("state.unwritten", match="request 1 starts from slot 3, whose row 2 is or was"):
        Launch(FN, cacheIndices=[1, 3, 2, 4]).without("convStates", 3, 2, 7)()
    for params in (CHUNKED, typical(ops.ChunkKdaFwd), ACL_CHUNKED):
        with found("state.unwritten", match="request 2 starts from uninitialised"):
            Launch(params).without("state", 2, 1, 0, 0)()
    for params in (OLDER, KDA, ACL_RECURRENT):
        launch = Launch(params, ssmStateIndices=[0, 2, 3, 1, 4, 5], numAcceptedTokens=None)
        with found("state.unwritten", match="request 1 starts from slot 1, whose head 1 is or was"):
            launch.without("state", slice(2), 1)()


@pytest.mark.parametrize("accepted", [1, 2, 3])
def test_a_count_may_select_only_a_draft_that_was_written(accepted):
    """The previous step had two tokens."""
    options = {"sizes": {"lengths": [3]}, "numAcceptedTokens": [accepted]}
    for launch in (
        Launch(UPDATE, cacheIndices=[1], **options).without("convStates", 1, 4),
        Launch(RECURRENT, ssmStateIndices=[[1, 2, 3]], **options).without("state", 3),
    ):
        if accepted < 3:
            assert not launch.unwritten()[0].any()
        else:
            with found("state.unwritten"):
                launch()


def test_poison_goes_forward_within_its_request_alone():
    y, pool = Launch(FN, cacheIndices=[1, 2, 3, 4]).without("x", [5, 35], 0).unwritten()
    assert (rows(y), rows(pool), rows(pool[1])) == ([5, 6, 7, 8, 35, 36], [1], [1])
    launch = Launch(CHUNKED).without("key", 0, 0, 67, 0).without("query", 0, 0, 80)
    out, final = launch.unwritten()
    assert (rows(out[0]), rows(final)) == ([67, 68, 69, 80], [0])
    launch = (
        Launch(OLDER, ssmStateIndices=[1, 2, 3, 4, 5, 6]).without("beta", 1).without("query", 4)
    )
    assert [*map(rows, launch.unwritten())] == [[1, 2, 4], [2, 3]]


def test_unwritten_tokens_may_run_on_slot_0_again_and_again_but_on_no_other():
    options = {"sizes": {"lengths": [1, 1]}, "numAcceptedTokens": None}
    launch = Launch(RECURRENT, ssmStateIndices=[0, 0], **options).without("value")
    for _ in range(3):
        assert poison(launch()[0]).all()
    assert not poison(launch.tensors["state"]).any(), "Attention's padding reads that page too."

    launch = Launch(RECURRENT, ssmStateIndices=[0, 1], **options).without("value")
    launch()
    with found("state.unwritten", match="slot 1, whose head 0 is or was computed from uninit"):
        launch()


def test_padding_may_start_from_a_slot_0_that_was_never_written():
    launch = Launch(OLDER, ssmStateIndices=[1, 2, 3, 0, 4, 5]).without("state", 0)
    assert [*map(rows, launch.unwritten())] == [[3], [0]]


def test_without_slots_the_first_request_has_slot_0_like_any_other():
    launch = Launch(KDA, ssmStateIndices=None, numAcceptedTokens=None).without("value", 0, 0)
    launch()
    with found("state.unwritten", match="request 0 starts from slot 0"):
        launch()


def test_an_unwritten_state_that_is_let_through_spoils_only_its_request():
    launch = Launch(OLDER, None, "warn", ssmStateIndices=[1, 2, 3, 4, 5, 6]).without("state", 4)
    assert [*map(rows, launch.unwritten())] == [[3], [4]]
    assert [each.rule for each in launch.device.findings] == ["state.unwritten"]
    launch.device.sanitizer.clear()


def test_a_convolution_that_is_let_through_skips_a_stray_slot_and_clamps_its_counts():
    launch = Launch(UPDATE, None, "off", cacheIndices=[1, 6, 2, 3], numAcceptedTokens=[0, 1, 9, 2])
    assert rows(launch.unwritten()[0]) == [3]
