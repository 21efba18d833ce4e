"""Sampling weighs only its candidates, and gives what weighing every token would."""

import numpy as np
import pytest

from firewing.engine.sampling import Sampling, best_tokens, distribution, draw
from firewing.engine.speculative import Proposal, pick


@pytest.mark.parametrize("seed", range(12))
def test_the_best_tokens_and_the_draw_among_them(seed):
    random = np.random.default_rng(seed)
    scores = random.normal(0, 3, random.choice([50, 1024, 5000])).round(seed % 2).astype(np.float32)
    scores[random.random(len(scores)) < seed / 13] = -np.inf
    scores[-1] = 20 * (seed % 3)
    for count in (1, 20, len(scores) // 2):
        best = np.argsort(-scores, kind="stable")[:count]
        assert best_tokens(scores, count).tolist() == best.tolist()
        expected, options = np.zeros(len(scores)), Sampling(5.0, top_k=count)
        expected[best] = np.exp(scores[best].astype(np.float64) / 5)
        np.testing.assert_allclose(distribution(scores, options), expected / expected.sum(), atol=1e-12)
        ours, plain = np.random.default_rng(seed), np.random.default_rng(seed)
        assert pick(scores, options, Proposal(), 0, ours) == draw(expected, plain)
