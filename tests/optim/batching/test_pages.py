"""The pool, its prefix cache and the plan of a step, against a model of what each page must hold."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from optim import DecoderConfig
from optim.batching.buckets import BUCKETS, WIDTH
from optim.batching.decoder import BatchedDecoder
from optim.batching.pages import SLAB, PagePool
from optim.batching.plan import Plan
from optim.batching.tables import PageTables
from optim.kernels.batched import DRAW, MAX_SPANS, PAGE
from tests.helpers import CPU, random_decoder


@pytest.mark.parametrize("seed", range(4))
def test_no_page_is_leaked_or_reused_while_it_is_held(seed):
    chance, slots = random.Random(seed), 12
    tables = PageTables(BatchedDecoder(random_decoder(DecoderConfig(1, 8, 8, 1, 1, 2)), 8 * PAGE, fused=True), slots)
    pool, prompts, written, hits = tables.pool, {}, {}, 0

    def meant(slot, position):
        """All that a position's keys follow from. After its prompt, a sequence is like no other."""
        salt, tokens, identity = prompts[slot]
        return (salt, tokens[: position + 1]) if position < len(tokens) and salt else (identity, position)

    for _ in range(600):
        slot, pool.most_pages, pool.most_idle = chance.randrange(slots), chance.choice([16, 64]), chance.choice([3, 40])
        if slot not in prompts or chance.random() < 0.15:
            tokens = b"".join(bytes([chance.random() < 0.2]) * 50 for _ in range(chance.randint(1, 8)))
            prompts[slot] = (salt := chance.choice([b"a", b"a", b"b", None]), tokens, object())
            tables.begin(slot, np.array([list(tokens)]), salt)
        elif chance.random() < 0.1:
            tables.release(slot)
            del prompts[slot]
        else:
            hits += tables.skip(slot, max(0, len(prompts[slot][1]) - 1 - tables.positions[slot]))
            start = int(tables.positions[slot])
            tables.reserve(slot, count := min(chance.randint(1, 150), 8 * PAGE - start))
            for position in range(start, start + count):
                page = tables.pages[slot][position // PAGE]
                assert pool.holders[page] == 1
                written[page, position % PAGE] = meant(slot, position)
            tables.positions[slot] += count
            tables.publish(slot, count)
            tables.send()
        for each in prompts:
            for position in range(0, tables.positions[each], 21):
                assert written[tables.pages[each][position // PAGE], position % PAGE] == meant(each, position)
        assert pool.holders == Counter(page for pages in tables.pages for page in pages)
        everywhere = [*pool.holders, *pool.idle, *pool.free]
        assert len(everywhere) == len(set(everywhere)) == len(pool)
        assert all(tables._tables[each, : len(pages)].tolist() == pages for each, pages in enumerate(tables.pages))
    assert hits > 20 * PAGE
    pool.most_idle = 0
    for slot in range(slots):
        tables.release(slot)
    assert len(pool) == 0


def filled(allocate, count):
    pool = PagePool(allocate)
    pages = [pool.take() for _ in range(count)]
    for page in pages:
        pool.publish(page, str(page).encode())
    return pool, pages


def test_when_the_device_is_full_the_least_recently_used_page_goes():
    slabs = [torch.empty(SLAB, 4)]

    def allocate(count):
        if not slabs:
            raise torch.OutOfMemoryError
        return slabs.pop()

    pool, pages = filled(allocate, SLAB)
    pool.release(pages[:3])
    pool.release([pool.share(str(pages[0]).encode())])
    assert [pool.take() for _ in range(3)] == [pages[1], pages[2], pages[0]]
    assert pool.share(str(pages[0]).encode()) is None
    with pytest.raises(torch.OutOfMemoryError):
        pool.take()


def test_scattered_idle_pages_do_not_keep_the_memory_of_a_crowd_that_has_left():
    pool, pages = filled(lambda count: torch.empty(count, 4), 20 * SLAB)
    pool.most_idle = 20
    pool.release(sorted(pages, key=lambda page: pages.index(page) % SLAB))
    assert 0 < len(pool.idle) <= len(pool) <= 40


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_its_bucket_and_covers_each_row_and_span_once(seed):
    chance = np.random.default_rng(seed)
    positions = chance.integers(0, chance.choice([200, 131_072]), steps := chance.choice([0, 1, 16, 100, WIDTH]))
    plan = Plan(np.arange(steps) + 1, positions, np.zeros((2, steps), np.int64))
    for _ in range(chance.choice([0, 2, 500])):
        if count := min(plan.room, chance.integers(1, chance.choice([3, 2000]))):
            plan.add(7, chance.integers(999), np.zeros((2, count), np.int64))
    shape = plan.shape(torch.device("cuda"))
    _, shares, tiles = shape.split(plan.upload(shape, np.zeros((1, 0), DRAW), CPU)[0])
    assert shape.rows in BUCKETS
    assert sorted(row + n for _, _, row, count in tiles.tolist() for n in range(count)) == [*range(steps, plan.rows)]
    read = [
        (row, page)
        for _, position, row, reach, way, ways in shares[shares[:, 5] > 0].tolist()
        for span in range(way, MAX_SPANS, ways)
        for page in range(span * reach, min((span + 1) * reach, position // PAGE + 1))
    ]
    assert sorted(read) == [(row, page) for row, at in enumerate(positions) for page in range(at // PAGE + 1)]
