"""The MLA reference against hand-worked cases, torch's attention and DeepSeek's own layer."""

import ml_dtypes
import numpy as np
import pytest

from sim_npu.reference.attention import mla

C, R, SCALE = 64, 16, 0.35  # Narrow, for speed. Scores have a standard deviation near 3.


def close(got, want, atol=1e-10):
    np.testing.assert_allclose(got, want, rtol=0, atol=atol, equal_nan=False, strict=True)


def sdpa(query, key, value, bias):
    """torch's attention on [tokens, heads, width] arrays. A boolean bias keeps where true."""
    torch = pytest.importorskip("torch")
    q, k, v = (torch.tensor(x.astype(np.float64)).transpose(0, 1) for x in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, torch.tensor(bias), scale=SCALE, enable_gqa=True
    )
    return out.transpose(0, 1).numpy()


def paginate(latents, ropes, cache="nd"):
    """Scatters sequences over shuffled pages. Unused rows and table entries are poison."""
    needed = [-(-len(rows) // 128) for rows in latents]
    free = iter(np.random.default_rng(0).permutation(sum(needed) + 1))
    table = np.full((len(latents), max(needed) + 1), -7)
    for b, count in enumerate(needed):
        table[b, :count] = [next(free) for _ in range(count)]
    pools = []
    for sequences, w in (latents, 32 if cache == "int8" else 16), (ropes, 16):
        width, dtype = sequences[0].shape[1], sequences[0].dtype
        page = (128, 1, width) if cache == "nd" else (width // w, 128, w)
        pool = np.full((sum(needed) + 1, *page), 99 if dtype == np.int8 else np.nan, dtype)
        for b, rows in enumerate(sequences):
            j, d = np.indices(rows.shape)
            where = (j % 128, 0, d) if cache == "nd" else (d // w, j % 128, d % w)
            pool[table[b, j // 128], *where] = rows
        pools.append(pool)
    return *pools, table, [len(rows) for rows in latents]


def causal(count, length):
    return np.tri(count, length, length - count, dtype=bool)


def full(count, length):
    return np.ones((count, length), bool)


def free_mask(count, rows):
    return -1e4 * ~np.tri(rows, 128, 1 - count, dtype=bool)


def check_paged(heads, counts, lengths, biases, cache="nd", **options):
    normal = np.random.default_rng(1).standard_normal
    query, keys = normal((sum(counts), heads, C + R)), [normal((n, C + R)) for n in lengths]
    pages = paginate([k[:, :C] for k in keys], [k[:, C:] for k in keys], cache)
    got, _ = mla.paged(
        *np.split(query, [C], -1), *pages, scale=SCALE, cache=cache, q_seqlen=counts, **options
    )
    parts = zip(np.split(query, np.cumsum(counts)[:-1]), keys, biases, strict=True)
    close(got, np.concatenate([sdpa(q, k[:, None], k[:, None, :C], m) for q, k, m in parts]))


@pytest.mark.parametrize("cache", ["nd", "nz"])
@pytest.mark.parametrize("heads", [8, 128])
def test_decode(heads, cache):
    lengths = [1, 127, 128, 129, 300]
    check_paged(heads, [1] * 5, lengths, [full(1, n) for n in lengths], cache)


def test_fewer_heads_are_not_causal_whatever_the_status():
    check_paged(64, [3, 2], [130, 9], [full(3, 130), full(2, 9)], mask_use_status=[1, 0])


def test_128_heads_are_causal_by_status_and_never_read_the_mask():
    unread = {"mask": np.full(1, np.nan), "mask_kind": "spec"}
    check_paged(128, [3, 3], [129, 9], [causal(3, 129), causal(3, 9)], **unread)
    check_paged(128, [3, 3], [129, 9], [causal(3, 129), full(3, 9)], mask_use_status=[1, 0])


@pytest.mark.parametrize("declared", [(5, 140), (700,), (4, 175)])
def test_spec_mask_is_a_flat_bias(declared):
    mask = np.random.default_rng(2).standard_normal((5, 140))
    biases = [mask[:2, :30], mask[2:]]
    check_paged(8, [2, 3], [30, 140], biases, mask=mask.reshape(declared), mask_kind="spec")


@pytest.mark.parametrize("count", [2, 3, 5])
def test_usual_free_mask_is_causal_across_page_edges(count):
    lengths = [count, 127, *range(128, 135), 256, 257]
    biases, mask = [causal(count, n) for n in lengths], free_mask(count, 125 + 2 * count)
    check_paged(8, [count] * len(lengths), lengths, biases, mask=mask, mask_kind="free")


def test_free_mask_has_a_slab_per_sequence():
    mask = np.stack([free_mask(2, 133), np.zeros((133, 128)), free_mask(4, 133)])
    biases = [causal(2, 50), full(3, 130), causal(4, 129)]
    check_paged(8, [2, 3, 4], [50, 130, 129], biases, mask=mask, mask_kind="free")


def test_lse_and_unwritten_rows_by_hand():
    latents = [np.empty((0, 1)), np.array([[7.0]]), np.array([[0.0], [np.log(3)]])]
    pages = paginate(latents, [np.ones_like(rows) for rows in latents])
    ones = np.ones((4, 1, 1))
    out, lse = mla.paged(2 * ones, 4 * ones, *pages, scale=0.5, q_seqlen=[2, 0, 1])
    close(out, np.reshape([0, 0, 0.75 * np.log(3), 0], (4, 1, 1)))
    close(lse, np.reshape([0, 0, 2 + np.log(4), 0], (4, 1, 1)))


def int8_weights(odds, heads=8, count=1):
    """The last query's weight on each key in `odds`, which gives exp(score); others have none."""
    latent, rope = np.zeros((max(odds) + 1, 32), np.int8), np.full((max(odds) + 1, 16), -50.0)
    for column, (j, odd) in enumerate(odds.items()):
        latent[j, column], rope[j] = 1, np.log(odd) / 16
    out, lse = mla.paged(
        np.zeros((count, heads, 32), np.int8),
        np.ones((count, heads, 16)),
        *paginate([latent], [rope], "int8"),
        scale=1,
        cache="int8",
        q_seqlen=[count],
        qk_descale=np.ones(heads),
        pv_descale=np.ones(heads),
        mask=np.full(1, np.nan),
        mask_kind="spec",
    )
    close(lse[-1, 0, 0], np.log(sum(odds.values())))
    return out[-1, 0, : len(odds)] * sum(odds.values())


def test_int8_probabilities_round_to_float16_and_then_to_even():
    # float16 takes 100.51 and 101.49 to the ties 100.5 and 101.5.
    odds = dict(enumerate([127, 100.51, 101.49, 0.4, 0.6]))
    close(int8_weights(odds), np.array([127.0, 100, 102, 0, 1]))


@pytest.mark.parametrize(
    ("heads", "count", "want"),
    [(8, 1, [127, 0, 0.25, 0.25]), (128, 1, [127, 0, 0, 0.25]), (8, 2, [127, 0, 0, 0.25])],
)
def test_int8_tile_depends_on_the_path(heads, count, want):
    odds = {0: 127, 127: 0.25, 511: 0.25, 512: 0.25}
    close(int8_weights(odds, heads, count), np.array(want))


def test_int8_descales_are_per_head_and_spare_the_rope():
    rng = np.random.default_rng(3)
    query, latent = (rng.integers(-128, 128, s, np.int8) for s in [(2, 8, C), (20, C)])
    query_rope, rope = rng.standard_normal((2, 8, R)), rng.standard_normal((20, R))
    qk, pv = rng.uniform(-3e-4, 3e-4, 8), rng.uniform(-1, 1, 8) / 128
    pages, options = paginate([latent], [rope], "int8"), {"qk_descale": qk, "pv_descale": pv}
    got, _ = mla.paged(
        query, query_rope, *pages, scale=SCALE, cache="int8", q_seqlen=[2], **options
    )
    q, k = np.dstack([query * qk[:, None], query_rope]), np.hstack([latent, rope])[:, None]
    want = pv[:, None] * sdpa(q, k, latent[:, None], causal(2, 20))
    close(got, want, atol=20 * 0.5 / 127)  # Each of 20 weights is off by half a level at most.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_tables": np.array([[-1]])}, "page numbers must be 0 to 1, got -1"),
        ({"context_lens": [129]}, "129 keys need 2 pages"),
        ({"context_lens": [-1]}, "only -1 keys"),
        ({"q_seqlen": [2]}, "a sum of 2"),
        ({"mask_kind": "spec", "mask": np.zeros(4)}, "at least 5 values, got 4"),
        ({"mask_kind": "free"}, "reads mask"),
    ],
)
def test_paged_refuses_calls_with_no_answer(change, message):
    query, pool = np.ones((1, 8, 4)), np.ones((2, 128, 1, 4))
    options = {"block_tables": np.array([[0]]), "context_lens": [5], "scale": 1, **change}
    with pytest.raises(ValueError, match=message):
        mla.paged(query, query, pool, pool, **options)


def prefill_inputs(tokens, rows, kv_heads=4, dtype=np.float16):
    shapes = [(tokens, 4, C), (tokens, 4, R), *[(rows, kv_heads, w) for w in (C, R, C)]]
    return [x.astype(dtype) for x in map(np.random.default_rng(4).standard_normal, shapes)]


def check_prefill(counts, lengths, biases, kv_heads=4, dtype=np.float16, **options):
    inputs = prefill_inputs(sum(counts), sum(lengths), kv_heads, dtype)
    got = mla.prefill(*inputs, counts, lengths, heads=4, kv_heads=kv_heads, scale=SCALE, **options)
    queries = np.split(np.dstack(inputs[:2]), np.cumsum(counts)[:-1])
    keys, values = (
        np.split(x, np.cumsum(lengths)[:-1]) for x in (np.dstack(inputs[2:4]), inputs[4])
    )
    close(got, np.concatenate(list(map(sdpa, queries, keys, values, biases))))


def hide(keep, dtype):
    return (~keep * (-1e4 if dtype == np.float16 else 1)).astype(dtype)


def test_prefill_without_a_mask_sees_every_key():
    check_prefill([1, 200], [1, 200], [full(1, 1), full(200, 200)])


def test_causal_prefill_groups_heads_and_rounds_the_prefix_down():
    biases = [causal(130, 130), causal(140, 396), np.tri(5, 205, 128, dtype=bool)]
    check_prefill([130, 140, 5], [130, 396, 205], biases, kv_heads=2, mask_kind="causal")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_usual_prefill_masks(dtype):
    n, triangle = [700, 3], hide(causal(512, 512), dtype)
    check_prefill(n, n, map(causal, n, n), dtype=dtype, mask_kind="free", mask=triangle)
    band = causal(700, 700) & ~np.tri(700, k=-150, dtype=bool)
    options = {"mask_kind": "swa", "mask": hide(band, dtype), "window": 150}
    check_prefill(n, n, [band, band[:3, :3]], dtype=dtype, **options)


def test_blank_prefill_masks_show_which_tiles_are_visited():
    behind = np.subtract.outer(np.arange(600) // 128, np.arange(600) // 128)
    check_prefill([600], [600], [behind >= 0], mask_kind="free", mask=np.zeros((512, 512)))
    for window, tiles in (128, 1), (129, 2):
        options = {"mask_kind": "swa", "mask": np.zeros((600, 600)), "window": window}
        check_prefill([600], [600], [(behind >= 0) & (behind <= tiles)], **options)


def test_float16_mask_values_overflow_in_bfloat16_prefill():
    inputs = prefill_inputs(3, 3, dtype=ml_dtypes.bfloat16)
    mask = hide(causal(512, 512), np.float16).astype(ml_dtypes.bfloat16)
    out = mla.prefill(*inputs, [3], [3], heads=4, kv_heads=4, scale=1, mask_kind="free", mask=mask)
    assert np.isnan(out[:2]).all() and np.isfinite(out[2]).all()


@pytest.mark.parametrize(
    ("shape", "want"),
    [((9, 1, 1), [0, 0, 7, 0]), ((4, 1, 1), [0, 0, 2, 0]), ((3, 3, 1), [0, 0, 2, 0])],
    ids=["padded", "packed", "batched-is-packed"],
)
def test_where_a_sequence_finds_its_keys(shape, want):
    rows, query = np.arange(np.prod(shape)).reshape(shape), np.zeros((4, 1))
    out = mla.prefill(
        query, query, rows, rows, rows + 10, [1, 1, 1], [1, 0, 3], heads=1, kv_heads=1, scale=1
    )
    close(out[:, 0], np.add(want, [10.0, 0, 10, 0]))  # The mean value, or 0 where unwritten.


def test_prefill_refuses_keys_past_the_end():
    with pytest.raises(ValueError, match="needs key rows 0 to 3, but there are 3"):
        mla.prefill(*prefill_inputs(4, 3), [4], [4], heads=4, kv_heads=4, scale=1)


@pytest.mark.parametrize(
    ("heads", "q_lora_rank", "yarn"), [(8, None, False), (16, 96, True), (128, 32, True)]
)
def test_reproduces_deepseek_attention(heads, q_lora_rank, yarn):
    import deepseek

    layer = deepseek.Layer(heads=heads, hidden_size=64, q_lora_rank=q_lora_rank, yarn=yarn)
    seen = layer.forward(np.random.default_rng(5).standard_normal((130, 64)), start=5000)
    scores = seen.query[-1] @ seen.latent.T + seen.query_rope[-1] @ seen.key_rope.T
    assert 2 < layer.scale * scores.std() < 4

    latents, _ = mla.paged(
        seen.query[-4:],
        seen.query_rope[-4:],
        *paginate([seen.latent], [seen.key_rope]),
        scale=layer.scale,
        q_seqlen=[4],
        mask=free_mask(4, 133),
        mask_kind="free",
    )
    close(layer.project(latents), seen.output[-4:])

    key_rope = np.repeat(seen.key_rope[:, None], heads, axis=1)
    inputs = seen.query_nope, seen.query_rope, seen.key_nope, key_rope, seen.value
    values = mla.prefill(
        *inputs, [130], [130], heads=heads, kv_heads=heads, scale=layer.scale, mask_kind="causal"
    )
    close(layer.project_values(values), seen.output)
