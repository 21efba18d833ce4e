"""What decoding on Metal does once and not again: Python, and compiling."""

import sys
from collections import Counter
from itertools import count
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES
from metal_counts import CountingDevice, counting
from metal_shim import emulated_metal, variant_of

import firewing
from firewing.api.model import engine_of
from firewing.engine import generate as loop
from firewing.engine.generate import forward
from firewing.engine.speculative import WidthChooser
from firewing.models import decoder
from firewing.models.blocks.deltanet import DeltaNet
from firewing.ops import attention, metal
from firewing.ops.fusing import FUSED_ROWS


def test_replayed_layers_carry_their_state_and_drop_tentative_rows(monkeypatch):
    """The tiny model's heads have no kernel in MLX, so the rule is kept from waiting, as that kernel would be."""
    golden, found, runs, mix = np.load(FIXTURES / "qwen-small/golden.npz"), [], Counter(), DeltaNet.__call__
    monkeypatch.setattr(attention, "enqueue", lambda result, _: result)
    monkeypatch.setattr(DeltaNet, "__call__", lambda self, *it: runs.update([id(self)]) or mix(self, *it))
    with emulated_metal(), firewing.load(FIXTURES / "qwen-small") as model:
        state = (engine := engine_of(model)).network.new_state()
        for place, token in enumerate(golden["ids"][:8].tolist()):
            output = forward(engine, [token, 7][: 1 + place % 2], state, tentative=bool(place % 2))
            found.append(np.array(engine.network.logits(output.streams[:1])))
            state.keep(place + 1)
    assert np.abs(np.concatenate(found) - golden["logits"][:8]).max() < 2e-3
    assert min(runs.values()) == 4  # for each width, a first run and a trace


@pytest.mark.parametrize("name", ["qwen-small", "granite-small"])
def test_a_new_width_of_window_needs_no_new_source(name, monkeypatch):
    """MLX spells an input of under 8 values differently, which is left out here: a kernel meets that limit once."""
    sources, launch = set(), CountingDevice.launch

    def noting(device, *kernel, **it):
        sources.add(variant_of(*kernel, **it)._replace(inputs=()))
        return launch(device, *kernel, **it)

    monkeypatch.setattr(CountingDevice, "launch", noting)
    with counting(), firewing.load(FIXTURES / name) as model:
        state, seen = (engine := engine_of(model)).network.new_state(), []
        for rows in (40, *[1] * 4, FUSED_ROWS, *range(2, FUSED_ROWS)):
            forward(engine, [1] * rows, state, tentative=rows < 40)
            state.keep(len(state))
            seen.append(len(sources))
    assert seen[4] < seen[5] == seen[-1]


def test_the_chooser_does_not_learn_from_a_window_that_checked_a_kernel():
    chooser, windows = WidthChooser(), count()

    def checking(*given):
        if next(windows) == 2:
            assert metal.passes("slow", lambda: [(mx.ones(1), np.ones(1))])
        return forward(*given)

    with (
        firewing.load(FIXTURES / "granite-small") as model,
        patch.multiple(loop, forward=checking, WidthChooser=lambda: chooser),
    ):
        model.generate([1, 2], max_tokens=2, ignore_eos=True, draft="none")  # on a Mac this checks the real kernels
        chooser.__init__()
        model.generate([1, 2], max_tokens=6, ignore_eos=True, draft="none")
    assert (chooser.windows, len(chooser.unfitted)) == (5, 3)  # nor is the first timed


def test_the_python_calls_of_a_decoded_layer(monkeypatch):
    """A count that stands for the host's time. The first layer has a DeltaNet, and here every expert hits."""
    calls, found, run_layer = [], [], decoder.run_layer
    monkeypatch.setattr(attention, "enqueue", lambda result, _: result)

    def profiled(*given):
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_globals.get("__name__") or ""))
        try:
            return run_layer(*given)
        finally:
            sys.setprofile(None)
            found.append(sum(name.startswith("firewing") for name in calls))
            calls.clear()

    monkeypatch.setattr(decoder, "run_layer", profiled)
    with counting(), firewing.load(FIXTURES / "qwen-small") as model:
        state = (engine := engine_of(model)).network.new_state()
        engine.memory.slot_limit = engine.cache.store.layers * engine.cache.store.experts - 1
        for _ in range(3):
            found.clear()
            forward(engine, [1], state)
    assert found[0] <= 105
