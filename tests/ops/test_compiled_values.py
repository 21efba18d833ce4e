"""The shim's values go through the real `mx.compile`, so what a program captures shows in them."""

from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES
from metal_shim import emulated_metal

import firewing
from firewing.api.model import engine_of
from firewing.engine.generate import forward
from firewing.ops import fusing, metal


def doubled(x):
    return metal.launch("doubled", {"x": x}, {"out": (1,)}, (1, 1), body="out[0] = 2 * x[0];")[0]


def test_a_replay_gives_new_values_through_kernels_and_mlx_without_running_python():
    traces = []

    def work(x):
        traces.append(x)
        return doubled(doubled(x) + x), doubled(-x)

    with emulated_metal():
        assert doubled(mx.ones(1)) == 2  # MLX traces a program twice if it is the first thing to run
        compiled = mx.compile(work)
        found = [compiled(mx.array([value])) for value in (1.0, 2.0, 5.0)]
    assert np.array(found).squeeze().tolist() == [[6, -2], [12, -4], [30, -10]] and len(traces) == 1


def test_a_program_cannot_look_at_a_kernels_result():
    with emulated_metal(), pytest.raises(ValueError, match="Attempting to eval"):
        mx.compile(lambda x: x * doubled(x).item())(mx.ones(1))


def error_of_decoding():
    golden = np.load(FIXTURES / "granite-small/golden.npz")
    with emulated_metal(), firewing.load(FIXTURES / "granite-small") as model:
        state = (engine := engine_of(model)).network.new_state()
        found = [engine.network.logits(forward(engine, [it], state).streams) for it in golden["ids"][:3].tolist()]
        return np.abs(np.concatenate(found) - golden["logits"][:3]).max()


def test_a_whole_model_shows_an_input_that_is_captured_as_a_constant():
    """Here a program takes its inputs from a list beside it. That is right unless it is compiled and replayed."""
    latest, run_fused, call = [], fusing.run_fused, fusing.Program.__call__

    def noting(programs, work, *arrays):
        latest[:] = (mx.array(np.array(it)) for it in arrays)
        return run_fused(programs, work, *arrays)

    assert error_of_decoding() < 2e-3
    with (
        patch.object(fusing, "run_fused", noting),
        patch.object(fusing.Program, "__call__", lambda program, *_: call(program, *latest)),
    ):
        assert error_of_decoding() > 0.1
        with patch("metal_shim.compile_with_values", lambda function: function):
            assert error_of_decoding() < 2e-3
