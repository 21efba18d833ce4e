"""The Metal sources, compiled as C++ and run through the code that a Mac runs. On a Mac, the GPU itself."""

import warnings
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES

import firewing
from firewing.ops import backend
from firewing.ops.backend import using
from firewing.ops.matrix import Encoding, linear, matrix_rows
from firewing.ops.metal import launch as metal_launch
from firewing.ops.metal.checks import random_slot, trusted
from firewing.ops.mixture import Bank, Expert, expert_mlp
from firewing.research.parity.metal_shim import emulated_metal
from firewing.storage.policy import LEAST_SLOTS

FORMATS = [("bf16", 0, 0), ("lossless", 0, 0), ("affine", 4, 64), ("affine", 6, 64), ("fp8", 0, 32)]


@contextmanager
def metal():
    """A kernel that fails its own check is an error here, since its stand-in would pass."""
    with using("metal") if backend.HAS_METAL else emulated_metal(), warnings.catch_warnings(action="error"):
        yield


def encoding(format, rows, cols):
    return Encoding(format[0], rows, cols, *format[1:])


def assert_close(found, expected):
    assert np.abs(np.array(found) - np.array(expected)).max() <= 1e-4 * np.abs(np.array(expected)).max()


needs_cpu_kernels = pytest.mark.skipif(backend.extension() is None, reason="needs the CPU kernels")


@needs_cpu_kernels
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_products_and_rows_equal_the_cpu_kernels(format):
    random = np.random.default_rng(1)
    (matrix,), ids = random_slot([encoding(format, 37, 576)], random), mx.array([36, 0, 5])
    for rows in (1, 6, 40):
        expected = linear(x := mx.array(random.normal(size=(rows, 576))), matrix), matrix_rows(matrix, ids)
        with metal():
            assert_close(linear(x, matrix), expected[0])
            assert_close(matrix_rows(matrix, ids), expected[1])


@needs_cpu_kernels
@pytest.mark.parametrize("format", FORMATS[:3], ids=str)
@pytest.mark.parametrize("pairs", [1, 40])
def test_experts_equal_the_cpu_kernels(format, pairs):
    random, shapes = np.random.default_rng(2), [(64, 128), (64, 128), (128, 64)]
    bank = Bank([Expert(*random_slot([encoding(format, *shape) for shape in shapes], random)) for _ in range(15)])
    rows, chosen = (mx.array(random.integers(count, size=pairs, dtype=np.int32)) for count in (5, 15))
    expected = expert_mlp(x := mx.array(random.normal(size=(5, 128))), bank, rows, chosen)
    with metal():
        assert_close(expert_mlp(x, bank, rows, chosen), expected)


@pytest.mark.parametrize("slots", [LEAST_SLOTS, 99])
def test_a_whole_model_agrees_with_transformers(slots):
    golden = np.load(FIXTURES / "qwen-small/golden.npz")
    with metal(), firewing.load(FIXTURES / "qwen-small") as model:
        model._engine.slot_limit = slots
        assert np.abs(model.logits(golden["ids"][:6].tolist()) - golden["logits"][:6]).max() < 2e-3


def test_a_kernel_that_does_not_compile_gives_way_to_mlx(monkeypatch):
    (matrix,), x = random_slot([Encoding("lossless", 8, 64)], np.random.default_rng(0)), mx.ones((1, 64))
    with using("mlx"):
        expected = linear(x, matrix)
    monkeypatch.setattr(metal_launch, "source", lambda name: "not a program")
    trusted.cache_clear()
    with emulated_metal(), pytest.warns(RuntimeWarning, match="does not run"):
        assert mx.array_equal(linear(x, matrix), expected)
    trusted.cache_clear()


def test_memory_is_wired_only_when_asked_and_within_the_systems_limit(monkeypatch):
    monkeypatch.setattr(backend, "HAS_METAL", True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 100})
    monkeypatch.setattr(mx, "set_wired_limit", (limits := []).append)
    backend.wire_memory(50)
    monkeypatch.setenv("FIREWING_WIRED", "1")
    backend.wire_memory(60)
    backend.wire_memory(500)
    assert limits == [60, 100]
