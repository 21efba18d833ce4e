"""The cycles that the Metal matmuls take for a weight, counted from their IR. The M1's estimates rest on them."""

from importlib.util import find_spec

import mlx.core as mx
import pytest
from metal_cycles import LOOK_UP, CycleCounter, cycles_a_weight, cycles_in_a_prompt
from metal_shim import emulated_metal

from firewing.base.files import settings
from firewing.ops import metal
from firewing.ops.metal_matmul import PAIR_WORK
from firewing.planning.estimate import KERNEL_FORMATS

pytestmark = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the ziglang package")
TABLE = "static constant uint table[][2] = {{1, 2}, {3, 5}, {8, 13}, {21, 34}};"


def cycles_of(value):
    counter, body = (
        CycleCounter(),
        f"const uint lane = thread_index_in_simdgroup, a = x[0], b = x[1]; out[0] = {value};",
    )
    with emulated_metal(counter):
        metal.launch("probe", {"x": mx.full(8, 3, mx.uint32)}, {"out": [1]}, (1, 2), ["out"], body, TABLE, UNUSED=0)
    return counter.cycles / 64


@pytest.mark.parametrize(
    ("value", "more"),
    [("(a ^ b) + 5u", 1), ("(a ^ b) << 3", 4), ("(a ^ b) >> 3 & 15u", 4), ("(a ^ b) * a", 4), ("(a ^ b) >> a", 8)],
)
def test_the_counter_charges_each_instruction_its_price(value, more):
    assert cycles_of(value) - cycles_of("a ^ b") == more


def test_the_counter_charges_each_word_that_is_looked_up():
    assert cycles_of("table[a][0] ^ table[a][1]") - cycles_of("table[a][0] ^ a") == LOOK_UP


def test_the_counter_charges_every_lane_for_the_busiest():
    def with_turns(turns):
        return cycles_of(f"[&] {{ uint v = a; for (uint i = 0; i < {turns}; ++i) v = v * v + b; return v; }}()")

    assert with_turns("(lane == 5u ? 9u * a : b)") >= with_turns("9u * a") > with_turns("a") + 24 * 5


@pytest.mark.parametrize("format", KERNEL_FORMATS)
def test_the_estimates_have_the_counts_of_todays_kernels(format):
    counted = cycles_a_weight(format), cycles_in_a_prompt(format)
    stated = tuple(map(float, settings()["cycles"].get(format, "0 0").split()))
    assert counted == pytest.approx(stated, rel=0.02), f"estimates.ini: {format} = {counted[0]:.1f} {counted[1]:.2f}"
    assert counted[1] <= 1.02 * PAIR_WORK


@pytest.mark.parametrize("format", ["affine4", "mxfp4", "mxfp4_gguf", "nvfp4", "q4_k"])
def test_four_bit_weights_take_at_most_eight_cycles(format):
    assert max(cycles_a_weight(format), one_row := cycles_a_weight(format, dense=True)) <= 8
    second_row = float(settings()["estimate"]["second_row_cycles"])
    assert cycles_a_weight(format, 2, dense=True) - one_row <= 1.02 * second_row


def test_the_trellis_takes_at_most_fourteen_cycles():
    assert cycles_a_weight("trellis") <= 14 < cycles_a_weight("trellis", activation_bits=32) <= 23
