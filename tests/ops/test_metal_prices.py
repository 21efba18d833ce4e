"""No GPU work is long, and a prompt waits seldom: the published models on an imagined M1."""

import os
import subprocess
import sys
from unittest.mock import patch

import mlx.core as mx
import pytest
from metal_prices import FORMATS, MODELS, allocating, fill, imagined, matrix_in, pricing, prompt_prices, run_pass

from firewing.engine.memory_plan import PassDemand
from firewing.models.blocks.vision import STRIP_TOKENS, VisionBlock, vision_config
from firewing.models.state import arrays_of
from firewing.ops.backend import queue_limit
from firewing.ops.matmul import linear

TARGET, LONGEST = "Qwen3.8-Flash-Next", 0.1


@pytest.mark.parametrize(
    "model, format",
    [
        (TARGET, "BF16"),
        ("Qwen3.5-122B-A10B", "GGUF"),
        ("Qwen3-30B-A3B", "MLX"),
        ("gpt-oss-120b", "MXFP4"),
        ("gemma-4-26B-A4B-it", "BF16"),
        ("granite-3.1-1b-a400m-instruct", "BF16"),
    ],
)
def test_an_8k_prompt(model, format):
    found = prompt_prices(model, format)
    assert found["waits"] < 3000 and found["longest command buffer, ms"] < 1e3 * LONGEST


@pytest.mark.parametrize(
    "model, format, block",
    [("gemma-4-26B-A4B-it", "BF16", 512), ("gemma-4-26B-A4B-it", "BF16", 2048), ("Qwen3.5-35B-A3B", "GGUF", 2048)],
)
def test_the_plan_covers_what_is_queued(model, format, block):
    """A first layer at its real width. The smaller block lies wholly in the memory of the experts' results."""
    with patch("metal_prices.BUFFER", buffer := mx.zeros(24_000_000, mx.uint8)):
        network, plan, _ = imagined(model, format)
    network.layers, network.embed = network.layers[:1], lambda ids: mx.zeros((len(ids), network.config.hidden_size))
    mx.eval(buffer)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with allocating(), patch("mlx.core.fast.gated_delta_update", lambda *it: mx.depends([it[2] * 1, it[5] * 1], it)):
        mx.eval(network.forward([1] * 2048, state := network.new_state(), block=block).streams)
    peak = mx.get_peak_memory() - before - sum(array.nbytes for array in arrays_of(state.layers[0]))
    assert 0.5 < peak / plan.items(PassDemand(2048, 2048, 0, block))["workspace"] < 1


@pytest.mark.parametrize("model", MODELS)
def test_the_end_of_the_longest_context(model):
    """In prefill, with drafts and in decode. Memory is plentiful, so it cuts nothing short."""
    network, *_ = imagined(model, "q4")
    context = 2**20 if model == TARGET else network.rotary.longest_context
    network.footprint = network.footprint._replace(block_row=10**9)
    for rows in (200, 16, 1):
        state = network.new_state()
        state.ids += [1] * (context - rows)
        for cache in (it for layer in state.layers for it in layer.values() if hasattr(it, "window")):
            cache.start = len(state) - cache.window
        with pricing() as device:
            run_pass(device, network, state, rows, rows)
        assert device.seconds["attention"] and device.buffer < LONGEST


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [16, 17, 256])
def test_the_widest_output_head(format, rows):
    with pricing() as device, queue_limit(10**10):
        linear(mx.zeros((rows, 3072)), matrix_in(FORMATS[format][0], 248_320, 3072))
    assert 0 < device.buffer < LONGEST


def test_a_canvas_after_the_longest_context():
    network, *_ = imagined("diffusiongemma-26B-A4B-it", "BF16")
    network.layers, state = network.layers[5:6], network.new_state()
    state.layers, state.ids = state.layers[5:6], [1] * 260_000
    with pricing() as device:
        network.logits(network.denoise([1] * 256, state, mx.zeros((256, network.vocab_size))))
    assert device.seconds["attention"] > 1 and device.buffer < LONGEST


def test_the_largest_picture():
    block = VisionBlock(vision_config(MODELS[TARGET]))
    fill(block, "BF16")
    count, angles = 16_384 // STRIP_TOKENS, mx.zeros((4 * STRIP_TOKENS, 36))
    with pricing() as device:
        block([mx.zeros((len(angles), 1152))] * count, [(angles, angles)] * count)
    assert device.seconds["attention"] > 1 and device.buffer < LONGEST


@pytest.mark.parametrize("given, expected", [(None, "1"), ("0", "0")])
def test_the_driver_is_asked_for_patience_before_the_first_device(given, expected):
    name = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"
    script = f"import os, mlx.core as mx; mx.metal.is_available = lambda: print(os.environ['{name}']); "
    environment = {key: value for key, value in (os.environ | {name: given}).items() if value}
    command = [sys.executable, "-c", script + "import firewing.ops.backend"]
    assert subprocess.check_output(command, env=environment, text=True).split() == [expected]
