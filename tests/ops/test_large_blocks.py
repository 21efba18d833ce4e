"""The lazy backends give the same values however a prompt is cut into blocks, chunks and batches."""

from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from metal_shim import emulated_metal

from firewing.models.attention import SlidingKVCache, attend_to, sliding_capacity
from firewing.models.decoder import next_blocks
from firewing.models.rotary import RopeSettings, Rotary
from firewing.models.state import State
from firewing.ops import attention, cases
from firewing.ops.backend import using


@pytest.mark.parametrize("window, block", [(5, 300), (200, 129), (130, 700)])
def test_a_sliding_window_gives_back_the_memory_of_a_large_block(window, block):
    state = State([layer := {name: SlidingKVCache(1, 2, window) for name in ("keys", "values")}])
    with using("mlx"):
        for rows in next_blocks(state, [0] * 1000, Rotary(RopeSettings(4096), 2), None, False, block):
            zeros, ends = mx.zeros((len(rows.ids), 1, 2)), np.arange(rows.first, rows.first + len(rows.ids))
            means = attend_to(layer, rows, zeros, zeros, zeros + mx.array(ends)[:, None, None], 1.0)[:, 0, 0]
            assert np.allclose(means, (np.maximum(0, ends + 1 - window) + ends) / 2, atol=1e-2)
            assert all(cache.buffer.shape[1] <= sliding_capacity(window) for cache in layer.values())


@pytest.mark.parametrize("work", [2**36, 2**21, 2**17])
def test_attention_by_a_mask_or_by_the_kernel_in_any_chunks(work):
    random = np.random.default_rng(0)
    q, keys, values = (random.normal(size=shape) for shape in ((70, 4, 20), (2, 99, 20), (2, 99, 20)))
    lists = [np.sort(random.permutation(20 + row)[: 1 + row % 30]) for row in range(70)]
    listed = mx.array(np.array([np.pad(it, (0, 30 - len(it)), constant_values=-1) for it in lists], np.int32))
    spans, arrays = mx.array([[0, 20 + row] for row in range(70)]), [*map(mx.array, (q, keys, values))]

    def by_hand(seen):
        odds = [np.exp(np.einsum("hw,hpw->hp", q[r], keys[:, it].repeat(2, 0)) / 4) for r, it in enumerate(seen)]
        terms = zip(odds, seen, strict=True)
        return [np.einsum("hp,hpw->hw", p / p.sum(1, keepdims=True), values[:, it].repeat(2, 0)) for p, it in terms]

    with emulated_metal(), patch("firewing.ops.backend.MOST_WORK", work):
        assert np.allclose(attention.sparse_attention(*arrays, listed, 0.25, spans), by_hand(lists), atol=1e-5)
        whole = by_hand([np.arange(20 + row) for row in range(70)])
        assert np.allclose(attention.span_attention(*arrays, spans, 0.25), whole, atol=1e-5)


def test_a_ggufs_heads_go_through_the_delta_rule_as_a_batch():
    with using("mlx"), patch.object(mx.fast, "gated_delta_update", wraps=mx.fast.gated_delta_update) as rule:
        assert cases.difference(cases.delta_case(np.random.default_rng(0), attention.gated_delta, 48, 48, 8)) < 1e-5
    assert rule.call_args.args[0].shape[::2] == (3, 16)
