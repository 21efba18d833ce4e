"""The Metal sources, compiled as C++ and run through the code that a Mac runs. On a Mac, the GPU itself.

Each kernel is held to each weight form in `tests/storage/test_forms.py`.
"""

import warnings
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES

import firewing
from firewing.api.model import runtime_of
from firewing.ops import backend
from firewing.ops.backend import using
from firewing.ops.matrix import linear
from firewing.ops.metal import launch as metal_launch
from firewing.ops.metal.checks import random_slot, trusted
from firewing.ops.weights import Encoding
from firewing.research.parity.metal_shim import emulated_metal
from firewing.storage.policy import LEAST_SLOTS


@contextmanager
def metal():
    """A kernel that fails its own check is an error here, since its stand-in would pass."""
    with using("metal") if backend.HAS_METAL else emulated_metal(), warnings.catch_warnings(action="error"):
        yield


@pytest.mark.parametrize("slots", [LEAST_SLOTS, 99])
def test_a_whole_model_agrees_with_transformers(slots):
    golden = np.load(FIXTURES / "qwen-small/golden.npz")
    with metal(), firewing.load(FIXTURES / "qwen-small") as model:
        runtime_of(model).engine.slot_limit = slots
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
