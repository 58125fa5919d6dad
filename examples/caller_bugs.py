"""Mistakes that callers of `torch_npu` make, each beside its corrected twin. Run

    sim-npu exec --sanitize=strict examples/caller_bugs.py

to see what each is told. Strict mode matters: some are warnings, which otherwise do not raise.
"""

import textwrap

import torch
import torch_npu

import sim_npu

torch.npu.config.allow_internal_format = True

HEADS, PAGE, SCALE = 16, 128, 0.07
BUGS = {}
"""Each bug and its twin, by the bug's name."""


def fixes(bug):
    def register(twin):
        BUGS[bug.__name__] = bug, twin
        return twin

    return register


def rand(*shape):
    return torch.randn(shape, dtype=torch.float16, device="npu")


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="npu")


def pool(make=torch.zeros):
    """Two pages of latents, and of rotary keys."""
    return [make(2, PAGE, 1, width, dtype=torch.float16, device="npu") for width in (512, 64)]


def ring(mask, seqlen):
    q, q_rope = rand(8, HEADS, 128), rand(8, HEADS, 64)
    torch_npu.atb.npu_ring_mla(
        q, q_rope, q, q_rope, q, mask, seqlen, HEADS, HEADS, mask_type="mask_type_triu"
    )


def triangle(value):
    return torch.full((512, 512), value, dtype=torch.float16, device="npu").triu(1)


def write(caches, slots, cache_mode="PA"):
    """Caches one token of each of `len(slots)` requests."""
    kv, angle = rand(len(slots), 1, 1, 576), rand(len(slots), 1, 1, 64)
    torch_npu.npu_kv_rmsnorm_rope_cache(
        kv, rand(512), angle.cos(), angle.sin(), slots, caches[1], caches[0], cache_mode=cache_mode
    )


def decode(q, caches, table, lengths, nz=False, **keywords):
    """`q` is [tokens, heads, 576]; by default each request has one token."""
    kv, k_rope = (c.view(2, 1, -1, PAGE, 16) if nz else c.view(2, 1, PAGE, -1) for c in caches)
    keywords.setdefault("actual_seq_qlen", list(range(1, len(q) + 1)))
    return torch_npu.npu_fused_infer_attention_score_v2(
        *(q[..., :512], kv, kv),
        query_rope=q[..., 512:],
        key_rope=k_rope,
        num_query_heads=q.shape[1],
        num_key_value_heads=1,
        input_layout="TND",
        softmax_scale=SCALE,
        block_table=table,
        block_size=PAGE,
        actual_seq_kvlen=lengths,
        **keywords,
    )[0]


def prefill(key, value):
    torch_npu.npu_fused_infer_attention_score(
        *(rand(8, HEADS, 128), key, value),
        query_rope=rand(8, HEADS, 64),
        key_rope=rand(8, HEADS, 64),
        num_heads=HEADS,
        input_layout="TND",
        actual_seq_lengths=[8],
        actual_seq_lengths_kv=[8],
    )


def preprocess(hidden):
    """The fused prologue of a bfloat16 model with one head, with every token as padding."""
    tokens = len(hidden)

    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device="npu")

    def stage(inputs, outputs):
        weight = torch_npu.npu_format_cast(ones(1, inputs // 32, outputs, 32, dtype=torch.int8), 29)
        return ones(inputs), ones(inputs) * 0, weight, ones(outputs, dtype=torch.float32) / inputs

    caches = [cache.bfloat16() for cache in pool()]
    torch_npu.atb.npu_mla_preprocess(
        *(hidden, *stage(7168, 2112), *stage(1536, 192)),
        *(ones(512), ones(tokens, 64), ones(tokens, 64) * 0, ones(1, 128, 512)),
        *(*caches, ints([-1] * tokens)),
        quant_scale0=ones(1),
        quant_offset0=ints([0], torch.int8),
        bias0=ints([0] * 2112),
        quant_scale1=ones(1),
        quant_offset1=ints([0], torch.int8),
        bias1=ints([0] * 192),
        quant_mode="per_tensor_quant_asymm",
        q_out0=ones(tokens, 1, 512),
        kv_cache_out0=caches[0],
        q_out1=ones(tokens, 1, 64),
        kv_cache_out1=caches[1],
    )


def captured_decode():
    """A graph, the inputs that it was captured with, and its output."""
    inputs = {"q": rand(1, HEADS, 576), "caches": pool(), "table": ints([[0]]), "lengths": [1]}
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out = decode(**inputs)
    return graph, inputs, out


def float16_ring_mask_of_ones():
    ring(triangle(1), torch.tensor([8], dtype=torch.int32))  # Right for bfloat16 only.


@fixes(float16_ring_mask_of_ones)
def float16_ring_mask_of_minus_infinity():
    ring(triangle(float("-inf")), torch.tensor([8], dtype=torch.int32))


def lengths_on_the_device():
    ring(triangle(float("-inf")), ints([8]))


@fixes(lengths_on_the_device)
def lengths_on_the_host():
    ring(triangle(float("-inf")), ints([8]).cpu())


def token_slots_in_a_page_mode():
    write(pool(), ints([5, 135], torch.int64), "PA_BLK_BNSD")  # Both land in row 0 of a page.


@fixes(token_slots_in_a_page_mode)
def token_slots_in_a_token_mode():
    write(pool(), ints([5, 135], torch.int64), "PA_BNSD")


def nz_page_read_as_nd():
    write(caches := pool(), ints([0, 1], torch.int64), "PA_NZ")
    decode(rand(1, HEADS, 576), caches, ints([[0]]), [2])


@fixes(nz_page_read_as_nd)
def nz_page_read_as_nz():
    write(caches := pool(), ints([0, 1], torch.int64), "PA_NZ")
    decode(rand(1, HEADS, 576), caches, ints([[0]]), [2], nz=True)


def slot_never_written():
    write(caches := pool(torch.empty), ints([0, 2], torch.int64))
    decode(rand(1, HEADS, 576), caches, ints([[0]]), [2])


@fixes(slot_never_written)
def every_slot_written():
    write(caches := pool(torch.empty), ints([0, 1], torch.int64))
    decode(rand(1, HEADS, 576), caches, ints([[0]]), [2])


def uninitialised_slot_list():
    slots = torch.empty(2, dtype=torch.int64, device="npu")
    slots[0] = 5  # The padding row keeps whatever was there.
    write(pool(), slots)


@fixes(uninitialised_slot_list)
def slot_list_padded_with_minus_one():
    slots = torch.full((2,), -1, dtype=torch.int64, device="npu")
    slots[0] = 5
    write(pool(), slots)


def lengths_stop_short_of_the_padding():
    decode(rand(4, HEADS, 576), pool(), ints([[0]] * 3), [9, 9, 9], actual_seq_qlen=[1, 2, 3])


@fixes(lengths_stop_short_of_the_padding)
def padding_is_a_request_of_its_own():
    decode(rand(4, HEADS, 576), pool(), ints([[0]] * 4), [9, 9, 9, 0], actual_seq_qlen=[1, 2, 3, 4])


def one_key_length_too_few():
    decode(rand(21, HEADS, 576), pool(), ints([[0]] * 21), [9] * 20)


@fixes(one_key_length_too_few)
def a_key_length_for_each_query_length():
    decode(rand(21, HEADS, 576), pool(), ints([[0]] * 21), [9] * 20 + [0])


def twenty_heads():
    decode(rand(1, 20, 576), pool(), ints([[0]]), [9])


@fixes(twenty_heads)
def heads_padded_to_a_power_of_two():
    q = torch.nn.functional.pad(rand(1, 20, 576), (0, 0, 0, 12))
    return decode(q, pool(), ints([[0]]), [9])[:, :20]


def too_many_tokens_to_preprocess():
    preprocess(rand(1025, 7168).bfloat16())


@fixes(too_many_tokens_to_preprocess)
def preprocess_in_chunks():
    for chunk in rand(1025, 7168).bfloat16().split(1024):
        preprocess(chunk)


def strided_key():
    key, value = rand(8, HEADS, 256).split(128, -1)
    prefill(key, value.contiguous())


@fixes(strided_key)
def contiguous_key():
    key, value = rand(8, HEADS, 256).split(128, -1)
    prefill(key.contiguous(), value.contiguous())


def block_table_too_narrow():
    decode(rand(1, HEADS, 576), pool(), ints([[0]]), [PAGE + 1])


@fixes(block_table_too_narrow)
def block_table_covers_the_length():
    decode(rand(1, HEADS, 576), pool(), ints([[0, 1]]), [PAGE + 1])


def replay_after_a_buffer_was_replaced():
    graph, inputs, out = captured_decode()
    inputs["table"] = ints([[1]])  # The graph still reads the old one's address.
    graph.replay()
    return out.cpu()


@fixes(replay_after_a_buffer_was_replaced)
def replay_after_a_buffer_was_refilled():
    graph, inputs, out = captured_decode()
    inputs["table"].copy_(ints([[1]]))
    graph.replay()
    return out.cpu()


def forked_capture(join):
    x, side = rand(4), torch.npu.Stream()
    with torch.npu.graph(torch.npu.NPUGraph()):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.mul_(2)
        if join:
            torch.npu.current_stream().wait_stream(side)


def side_stream_never_joined():
    forked_capture(join=False)


@fixes(side_stream_never_joined)
def side_stream_joined():
    forked_capture(join=True)


def capture_layers(sizes):
    x, graphs = rand(1), [torch.npu.NPUGraph() for _ in range(40 * sizes)]
    for graph in graphs:
        with torch.npu.graph(graph):
            x.add_(1)


def more_graphs_than_streams():
    capture_layers(sizes=67)


@fixes(more_graphs_than_streams)
def fewer_batch_sizes():
    capture_layers(sizes=15)


def two_updated_replays(wait):
    x, graph, side, ready = (
        rand(4),
        torch.npu.NPUGraph(),
        torch.npu.Stream(),
        torch.npu.ExternalEvent(),
    )
    with torch.npu.graph(graph):
        ready.wait()
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
        x.add_(0)
        group = torch.npu.graph_task_group_end(torch.npu.current_stream())
    for step in range(2):
        if wait:
            side.wait_stream(torch.npu.current_stream())
        graph.replay()
        with torch.npu.stream(side):
            torch.npu.graph_task_update_begin(side, group)
            x.add_(step)
            try:
                torch.npu.graph_task_update_end(side)
            finally:
                ready.record()


def update_overtakes_the_last_replay():
    two_updated_replays(wait=False)


@fixes(update_overtakes_the_last_replay)
def update_waits_for_the_last_replay():
    two_updated_replays(wait=True)


def sample_twice(record):
    side, main, weights = torch.npu.Stream(), torch.npu.current_stream(), rand(8)
    for _ in range(2):
        with torch.npu.stream(side):
            noise = torch.empty(8, device="npu").exponential_()
        main.wait_stream(side)
        if record:
            noise.record_stream(main)
        (weights / noise).argmax()
        del noise


def dropped_while_another_stream_reads():
    sample_twice(record=False)


@fixes(dropped_while_another_stream_reads)
def recorded_on_the_other_stream():
    sample_twice(record=True)


def upload_twice(wait):
    host = torch.zeros(2, dtype=torch.int32, pin_memory=True)
    for offsets in ([0, 3], [0, 7]):
        host.numpy()[:] = offsets
        host.to("npu", non_blocking=True).sum()
        if wait:
            torch.npu.current_stream().record_event().synchronize()
    torch.npu.synchronize()


def pinned_buffer_refilled_too_soon():
    upload_twice(wait=False)


@fixes(pinned_buffer_refilled_too_soon)
def pinned_buffer_refilled_after_its_copy():
    upload_twice(wait=True)


def download_read_too_soon():
    return rand(4).to("cpu", non_blocking=True).tolist()


@fixes(download_read_too_soon)
def download_read_after_a_wait():
    host = rand(4).to("cpu", non_blocking=True)
    torch.npu.synchronize()
    return host.tolist()


def weak_reference_outlives_its_tensor():
    return torch_npu._C._weak_ref_tensor(rand(4)) + 1


@fixes(weak_reference_outlives_its_tensor)
def weak_reference_into_a_graph_pool():
    """Unlike the tensors themselves, these let each layer reuse the memory of the last."""
    x, graph, kept = rand(4), torch.npu.NPUGraph(), []
    with torch.npu.graph(graph):
        for _ in range(8):
            kept.append(torch_npu._C._weak_ref_tensor(x * 2))
    graph.replay()
    return kept[-1] + 1


def main():
    for name, (bug, twin) in BUGS.items():
        try:
            bug()
            message = "Nothing was raised. Run with --sanitize=strict."
        except RuntimeError as error:
            message = f"{type(error).__name__}: {error}"
        sim_npu.torch_backend.install().sanitizer.clear()  # Or the error would fail this run.
        twin()
        indented = textwrap.fill(message, 100, initial_indent="    ", subsequent_indent="    ")
        print(f"{name}\n{indented}\n    Fixed by {twin.__name__}.\n")


if __name__ == "__main__":
    main()
