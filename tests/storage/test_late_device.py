"""A GPU reads a slot some time after the work was queued. Until then the slot must not be refilled."""

import time
from dataclasses import replace
from random import Random

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES

from firewing.loading.weight_map import read_weight_map
from firewing.ops.backend import using
from firewing.storage import experts
from firewing.storage.cache import ExpertCache
from firewing.storage.reader import Reader


class LateDevice:
    """Does work in order, each piece either by chance or as late as it may: when the host waits for it."""

    def __init__(self, random):
        self.random, self.queue, self.done, self.spoiled = random, [], 0, 0

    def expert_mlp(self, x, bank, rows, *_):
        slots = [np.array(expert.gate.buffer, copy=False) for expert in bank.experts]
        self.queue.append((result := x[rows], slots, [slot.copy() for slot in slots]))
        self.work(self.random.integers(len(self.queue)) * (self.random.random() < 0.2))
        return result

    def work(self, count):
        time.sleep(self.random.random() * 0.002)
        for _, slots, expected in self.queue[:count]:
            self.spoiled += sum(not np.array_equal(*pair) for pair in zip(slots, expected, strict=True))
        self.queue, self.done = self.queue[count:], self.done + count

    def eval(self, *trees):
        wanted = {id(it) for tree in trees for it in (tree if isinstance(tree, list) else [tree])}
        self.work(max((n + 1 for n, (result, *_) in enumerate(self.queue) if id(result) in wanted), default=0))


@pytest.mark.parametrize("slots, widest", [(1, 1), (2, 1), (5, 1), (9, 1), (16, 1), (20, 2)])
def test_no_slot_is_refilled_while_queued_work_may_read_it(slots, widest, disk, monkeypatch):
    """The routes do not depend on the layers before, so only the cache's own waits protect the slots."""
    store, random = read_weight_map(FIXTURES / "granite-small").expert_store(), np.random.default_rng(slots)
    store = replace(store, sizes=[store.slot_bytes, widest * store.slot_bytes, store.slot_bytes])
    chance, preadv = Random(slots), disk[0]
    disk[0] = lambda *given: time.sleep(chance.random() ** 2 / 300) or preadv(*given)
    cache, device = ExpertCache(store, Reader()), LateDevice(random)
    monkeypatch.setattr(experts, "expert_mlp", device.expert_mlp)
    monkeypatch.setattr(mx, "eval", device.eval)
    monkeypatch.setattr(mx, "synchronize", lambda: device.work(len(device.queue)))

    def routes(x):
        return mx.array(random.random((len(x), store.experts)).argsort()[:, : store.top], mx.int32)

    with using("mlx"):
        for visit in range(60):
            cache.resize(slots + visit // 10 % 2, store.top)
            x, layer = mx.ones((int(random.choice([1, 1, 3, 20])), 8)), visit % store.layers
            predict_next = routes if layer + 1 < store.layers else None
            experts.StreamedExperts(cache, layer)(x, routes(x), mx.ones((len(x), store.top)), predict_next)
        cache.settle()
    cache.reader.close()
    assert device.spoiled == 0 and device.done >= 60
