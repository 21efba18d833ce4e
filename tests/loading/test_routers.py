"""Routers stay in memory as they are stored, and compute as if they were float32."""

import mlx.core as mx
import numpy as np
import pytest

import firewing
from firewing.base.files import project_root
from firewing.loading.weight_map import read_weight_map
from firewing.ops.matmul import linear, matrix_rows
from firewing.ops.weights import matrix_of
from firewing.storage.cache import ExpertCache
from firewing.storage.reader import Reader, Slot


@pytest.mark.parametrize("name", ["qwen-small", "gpt-oss-small", "gemma4-small", "packs/v1-zstd", "packs/v1-q4"])
def test_a_router_is_not_widened_and_keeps_its_bits(name):
    weight_map = read_weight_map(project_root() / "fixtures" / name)
    weight_map.set_precision("auto", None)
    cache = ExpertCache(weight_map.expert_store(), Reader())
    for path in (path for path, spec in weight_map.specs.items() if spec.kind == "router"):
        router, (rows, cols) = weight_map.read(path, cache), weight_map.specs[path].shape
        assert router.encoding.format in ("bf16", "lossless") and router.activation_bits == 32
        assert weight_map.resident_bytes(path) == weight_map.places[path].padded_size + Slot.OVERHEAD
        wide = matrix_of(matrix_rows(router, mx.arange(rows)))
        for count in (1, 40):
            x = mx.array(np.random.default_rng(count).normal(size=(count, cols)), mx.float32)
            difference = mx.abs(linear(x, router) - linear(x, wide)).max()
            assert difference <= (1e-5 if mx.metal.is_available() else 0)


def test_a_quantized_router_shares_its_input_with_matrices_that_round_it():
    """MLX's conversions quantize the shared expert's gate too."""
    golden = np.load((folder := project_root() / "fixtures/mlx/qwen35-small") / "golden.npz")
    with firewing.load(folder) as model:
        assert np.abs(model.logits(golden["ids"].tolist()) - golden["logits"]).mean() < 0.1 * golden["logits"].std()
        assert len(model.generate([1], max_tokens=3, ignore_eos=True).token_ids) == 3
