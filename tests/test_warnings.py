"""A warning passes a run, so each needs a reason. Anything else is an error or a refusal."""

from sim_npu import catalogue

DEVICE_RESULT = {
    "aten.double": "the cast gives float32",
    "attention.mask-convention": "the mask is read in the dtype's own convention",
    "cache-load.output-rank": "the output is filled as flat memory",
    "capture.unused-update": "the captured values are replayed",
    "compressor.lost-entry": "the entry's row is a spare one, or is left out",
    "compressor.null-page": "page 0 is read like any other",
    "dispatch-ffn-combine.dropped-rows": "the rows add nothing to their tokens",
    "fa-update.exp-range": "the sum overflows or vanishes, as no maximum is subtracted",
    "format.not-allowed": "the tensor stays ND",
    "mega-moe.dropped-rows": "some rows add nothing to their tokens",
    "fused-attention.ignored-scale": "the scale is not applied",
    "graph.input-chunk": "part 0 is read",
    "graph.reshape-size": "the same bytes are read under the new shape",
    "hccl.swapped": "calls pair up in their order, whatever their lines",
    "kv-cache.page-offset": "the row is dropped",
    "launch.changed-descriptor": "setup's descriptor counts",
    "launch.stale-host-data": "the copy that setup or the capture took is used",
    "mla.descale-surplus": "the surplus is not read",
    "mla.ignored-mask": "the causal rule is applied, and not the mask",
    "mla.ignored-status": "every sequence is masked",
    "mla.mask-row-length": "the mask is read with the kernel's row length",
    "mla.nan-scale": "the result is NaN",
    "mla.padded-keys": "the keys are read as packed",
    "mla.score-overflow": "the row is NaN",
    "mla.unaligned-prefix": "the prefix is rounded down",
    "moe-gating-hash.ignored-table": "the experts are ranked",
    "moe.unknown-expert": "the choice is dropped",
    "paged-attention.shifted-rows": "later requests use the earlier rows",
    "partial-rotary.unknown-mode": "nothing is rotated",
    "preprocess.cache-shape": "slots land by the mode's own layout",
    "preprocess.scale-bits": "the scale's bits are read as bfloat16",
    "preprocess.surplus": "the surplus is not read",
    "preprocess.transposed-wuk": "the weight is read untransposed",
    "preprocess.zero-factor": "the product is 0",
    "profiler.ignored": "a default takes the value's place, or the call does nothing",
    "quant.int4-range": "the low four bits are kept",
    "replay.other-buffer": "the captured buffer is used",
    "ring.mask-misread": "one 512 x 512 matrix is read",
    "ring.mask-pattern": "tiles are skipped as for the causal mask",
    "ring.nonfinite-scale": "the result is NaN",
    "ring.score-overflow": "the row is NaN",
    "rms-norm.ignored-bias": "no bias is added",
    "self-attention.mask-pattern": "tiles are skipped as for the causal mask",
    "sparse-attention.ignored-value": "the key's latents serve as values",
    "sparse-attention.unread-index": "the index is not read",
    "shared-key.ignored-slots": "the window is used",
    "tensor.output-shape": "only the leading elements are written",
    "tensor.status-without-host": "it counts as all ones",
    "transfer.failed": "the caller is given the failure, and the destination becomes poison",
    "transdata.output-extents": "the same bytes are written",
    "wrapper.ignored-result": "the earlier result is not merged",
    "wrapper.lost-output": "the output is left as it was",
    # These give the right result, slowly.
    "aten.ai-cpu": "it runs on the AI CPU",
    "aten.host-fallback": "it runs on the host",
    "metadata.unbalanced": "the cores' shares are uneven",
    "wrapper.device-lengths": "the host waits for the lengths",
}
"""We give what the device gives, so a test of the numbers ends alike on both."""

CORRECT_PROGRAMS = {
    "attention.surplus-rows": "a batch is padded to a captured size",
    "cache-load.start-remainder": "the operator's own upstream tests pass such starts",
    "cache-write.surplus-rows": "a batch is padded to a captured size",
    "cache.repeated-slot": "engines send all padding to one slot",
    "copy.source-partly-written": "vLLM's drafts write entries that the host does not look at",
    "flash-attention.hidden-row": "padding is masked wholly; its row becomes poison",
    "groups.uncovered-rows": "experts' rows are padded; the rest stay as they were",
    "linear-attention.untried-length": "the newer kernel may take such lengths",
    "moe.unwritten-row": "padding is routed to no expert; its row becomes poison",
    "preprocess.zero-token": "padding is zeros; its row becomes poison",
    "quant.unpacked-scale": "the operator's own upstream tests pass such scales",
    "ring.surplus-keys": "keys are gathered into a larger buffer",
    "scatter-nd.repeated-index": "engines send all padding to one place",
    "triton.ignored-assertion": "the device compiles an assertion only for debugging",
    "triton.tight-buffer": "the compiler does not double every buffer, so such kernels can fit",
}


def test_every_warning_has_its_reason_and_is_never_an_error_too():
    severities = {
        name: {check["severity"] for check in forms["checks"]}
        for name, forms in catalogue.by_rule_name().items()
        if forms["checks"]
    }
    assert all(len(each) == 1 for each in severities.values())
    warnings = {name for name, each in severities.items() if each != {"error"}}
    assert warnings == DEVICE_RESULT.keys() ^ CORRECT_PROGRAMS.keys()
