import numpy as np
import pytest

from sim_npu.serving import OutOfPagesError, PageAllocator


def test_tables_slots_and_lengths():
    pages = PageAllocator(5, page_size=4)
    pages.allocate("a", 3)
    pages.allocate("b", 1)
    for got, want in [
        (pages.append("a", 3), [3, 8, 9]),
        (pages.block_tables("ab"), [[0, 2], [1, 0]]),
        (pages.block_tables("b", width=3), [[1, 0, 0]]),
        (pages.lengths("ba"), [1, 6]),
    ]:
        np.testing.assert_array_equal(got, np.array(want, np.int32), strict=True)


def test_running_out_loses_nothing():
    pages = PageAllocator(3, page_size=4)
    pages.allocate("a", 5)
    with pytest.raises(OutOfPagesError, match=r"'a' needs 2 more .* 13 tokens, but 1 of 3"):
        pages.append("a", 8)
    with pytest.raises(OutOfPagesError):
        pages.allocate("b", 5)
    assert ("b" in pages, pages.length("a"), pages.free_pages) == (False, 5, 1)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda p: p.allocate("a"), ValueError, "exists"),
        (lambda p: p.fork("a", "b"), ValueError, "exists"),
        (lambda p: p.fork("a", "c", 7), ValueError, "0 to 6, got 7"),
        (lambda p: p.append("c"), KeyError, "no sequence 'c'"),
        (lambda p: p.append("a", -1), ValueError, "got -1"),
        (lambda p: p.append("a", 1.5), TypeError, "whole number"),
        (lambda p: p.truncate("a", 7), ValueError, "0 to 6, got 7"),
        (lambda p: p.truncate("a", 3), ValueError, "another sequence shares. Cut it to 0"),
        (lambda p: p.block_tables("a", width=1), ValueError, "width from 2"),
        (lambda p: PageAllocator(2**24 + 1), ValueError, "pages from 1 to 16777216"),
    ],
)
def test_misuse_is_refused(call, error, says):
    pages = PageAllocator(4, page_size=4)
    pages.allocate("a", 6)
    assert pages.fork("a", "b") == 4
    with pytest.raises(error, match=says):
        call(pages)
    assert (pages.lengths("ab").tolist(), pages.free_pages) == ([6, 4], 2)


@pytest.mark.parametrize("seed", range(8))
def test_every_sequence_reads_back_what_it_wrote(seed):
    rng, size = np.random.default_rng(seed), 1 + seed % 4
    pages, pool, model = PageAllocator(12, size), np.full((12, size), np.nan), {}
    for new in range(400):
        name = rng.choice(list(model)) if model else None
        action = rng.choice(["new", "add", "add", "fork", "cut", "free"]) if model else "new"
        tokens = rng.random(rng.integers(3 * size))
        point = rng.integers(len(model.get(name, [])) + 1)
        try:
            if action == "new":
                pool.flat[pages.allocate(new, len(tokens))] = tokens
                model[new] = list(tokens)
            elif action == "add":
                pool.flat[pages.append(name, len(tokens))] = tokens
                model[name] += list(tokens)
            elif action == "fork":
                assert pages.fork(name, new, point) == point - point % size
                model[new] = model[name][: point - point % size]
            elif action == "cut":
                pages.truncate(name, point)
                del model[name][point:]
            else:
                pages.free(name)
                del model[name]
        except OutOfPagesError:
            assert len(tokens) > pages.free_pages * size
        except ValueError:
            assert sum(model[name][point] in others for others in model.values()) > 1
        used = set()
        for (name, want), table in zip(model.items(), pages.block_tables(model), strict=True):
            assert pool[table].ravel()[: pages.length(name)].tolist() == want
            assert pool.flat[pages.slots(name)].tolist() == want
            used |= set(table[: -(-len(want) // size)])
        assert pages.free_pages == 12 - len(used)
