"""What a Metal kernel costs an M1's ALU, counted from its optimized IR.

Clang optimizes the kernel as scalar code. Each basic block of the IR gets a price and a counter, and then the kernel
runs here, on a real shape. A SIMD group pays for a block as often as its busiest lane runs it, in all 32 lanes. So
addresses, set-up, idle lanes and the final sums are all in the count.

This is not Apple's compiler, and a load costs only its issue, unless it is from a code book: caches, registers and
latency are not modelled.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from functools import cache
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from matrices import lossless_matrix
from metal_shim import emulated_metal

from firewing.ops import metal, metal_matmul
from firewing.ops.cases import random_slot
from firewing.ops.weights import FORMAT_TABLE, Bank, Encoding, Expert, Matrix

# Cycles of a lane, from philipturner/metal-benchmarks. Whatever is not listed takes 1.
SLOW, VARIABLE_RIGHT_SHIFT, FRAGMENT_MATMUL, LIBRARY_CALL = 4, 8, 18, 40
# Each lane looks up a word of its own, so that is priced as data: a core's first cache gives its 128 lanes 64 bytes a
# cycle. Assumed: the book stays in that cache, scattered words are as fast as a line's, and nothing overlaps them.
LOOK_UP = 8
SLOW_STEPS = {"shl", "lshr", "ashr", "sext", "mul", "uitofp", "sitofp", "fptoui", "fptosi", "simd_shuffle_xor"}
# These make no instruction. A float32 operation reads a half as it is: see agx_optimizer.c in Mesa.
FREE = {"phi", "bitcast", "zext", "trunc", "fpext", "extractelement", "extractvalue", "fneg", "freeze"}
FREE |= {"llvm.fabs", "llvm.assume", "ret", "unreachable"}
PRICES = dict.fromkeys(FREE, 0) | dict.fromkeys(SLOW_STEPS, SLOW) | {"fragment_matmul": FRAGMENT_MATMUL}
PRICES |= dict.fromkeys(("udiv", "urem", "fdiv", "exp"), LIBRARY_CALL)

PRELUDE = """
#define device
#define constant const volatile  // which marks a look-up
#define thread
#define OPAQUE extern "C" __attribute__((weak, const, noinline))
typedef unsigned char uint8_t; typedef unsigned short ushort; typedef unsigned uint, uint32_t; typedef int int32_t;
typedef _Float16 half; typedef half half2 __attribute__((ext_vector_type(2)));
struct uint3 { uint x, y, z; };
template <class To, class From> To as_type(From from) { return __builtin_bit_cast(To, from); }
namespace metal {
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float abs(float x) { return __builtin_fabsf(x); }
float simd_sum(float), simd_max(float);
OPAQUE float simd_shuffle_xor(float x, ushort) { return x; }
namespace precise { OPAQUE float exp(float x) { return x; } float log(float); }
struct Pair { float values[2]; };
struct simdgroup_float8x8 { Pair own; float* thread_elements() { return own.values; } };
OPAQUE float fragment_matmul(float, float, float, float, float c, float) { return c; }
inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8 a, simdgroup_float8x8 b, simdgroup_float8x8 c) {
  const float *x = a.own.values, *y = b.own.values, *z = c.own.values;
  d.own.values[0] = d.own.values[1] = fragment_matmul(x[0], x[1], y[0], y[1], z[0], z[1]);
}
}
"""  # noqa: E501
CLANG = [sys.executable, "-m", "ziglang", "clang", "-fPIC", "-w", "-ffp-contract=off"]
OPTIMIZE = "-O2 -fno-vectorize -fno-slp-vectorize -fno-unroll-loops -S -emit-llvm -o -"
TYPES = {mx.float32: "float", mx.uint8: "uint8_t", mx.uint32: "uint32_t", mx.int32: "int32_t"}


def price(line: str, code: str) -> int:
    """Of one instruction of the function `code`."""
    result, step, operands = re.match(r"\s*(?:(%\S+) = )?(?:tail )?(\w+) ?(.*)", line).groups()
    constant = re.search(r", (?:i32 |i64 )?(-?\d+)\)?( #\d+)?$", operands)
    if step == "call":
        step = re.search(r"@(llvm\.\w+|\w+)", operands)[1]
    assert step != "alloca" and not step.startswith("_Z"), f"a spill, or a function that is not inlined: {line}"
    if step in ("llvm.fshl", "llvm.fshr"):  # two shifts and an or
        return SLOW + 1 + (SLOW if constant else VARIABLE_RIGHT_SHIFT)
    if step in ("lshr", "ashr") and not constant:
        return VARIABLE_RIGHT_SHIFT
    if step == "and" and constant and not (mask := int(constant[1])) & mask + 1:
        shifted = operands.split()[-2].rstrip(",")
        if re.search(rf"{shifted} = lshr", code) and len(re.findall(rf"{shifted}\b", code)) == 2:
            return 0  # with its shift, one bit extract
    if step == "load" and operands.startswith("volatile"):
        return LOOK_UP
    if step == "getelementptr" and constant:
        return 0
    return PRICES.get(step, 1)


def clang(flags: str, program: str) -> str:
    result = subprocess.run([*CLANG, *flags.split(), "-"], input=program, text=True, capture_output=True)
    assert not result.returncode, result.stderr
    return result.stdout


@cache
def instrumented(program: str) -> tuple[Any, np.ndarray]:
    """The compiled program, whose `body` counts the runs of each of its blocks, and their prices."""
    ir = clang(f"-x ir {OPTIMIZE}", clang(f"-x c++ -std=c++14 {OPTIMIZE}", program))  # twice, as on a Mac
    code, prices, blocks = re.search(r"(?s)@body\([^\n]*\{\n(.*?)\n\}", ir)[1], [], []
    for number, block in enumerate(code.split("\n\n")):
        lines = block.split("\n")
        prices.append(sum(price(line, code) for line in lines if re.match(r"  [%a-z]", line)))
        first = next(i for i, line in enumerate(lines) if line.startswith("  ") and " = phi " not in line)
        blocks.append("\n".join([*lines[:first], f"  call void @visit(i32 {number})", *lines[first:]]))
    counting = re.sub(r"memory\([^)]*\)", "", ir.replace(code, "\n\n".join(blocks)))
    with tempfile.TemporaryDirectory() as folder:
        clang(f"-x ir -c -o {folder}/kernel.o", counting)
        subprocess.run(["cc", "-shared", f"{folder}/kernel.o", "-lm", "-o", f"{folder}/kernel.so"], check=True)
        return ctypes.CDLL(f"{folder}/kernel.so"), np.array(prices)


class CycleCounter:
    """Stands in for the GPU in `emulated_metal`. Its results are zeros."""

    def __init__(self) -> None:
        self.cycles = 0  # summed over the lanes of every launch

    def __call__(self, name: str, takes: list[str], gives: list[str], body: str, header: str, **launch: Any) -> Any:
        outputs = [mx.zeros(*it) for it in zip(launch["output_shapes"], launch["output_dtypes"], strict=True)]
        arrays = dict(zip([*takes, *gives], [*launch["inputs"], *outputs], strict=True))
        types = [f"{'const ' * (key in takes)}{TYPES[array.dtype]}*" for key, array in arrays.items()]
        library, prices = instrumented(f"""{PRELUDE}{header}
enum : int {{ {", ".join(f"{key} = {value}" for key, value in launch["template"])} }};
extern "C" {{
uint* visits;
void visit(int block) {{ ++visits[block]; }}
__attribute__((weak)) void body({", ".join(map(" __restrict ".join, zip(types, arrays, strict=True)))}, uint y, uint z, uint thread_index_in_simdgroup) {{
const uint3 thread_position_in_grid{{thread_index_in_simdgroup, y, z}};
{body}
}}
void run(void** buffers, uint y, uint z, uint* counts, uint blocks) {{
  for (uint lane = 0; lane < 32; ++lane)
    visits = counts + lane * blocks, body({", ".join(f"({it})buffers[{i}]" for i, it in enumerate(types))}, y, z, lane);
}}
}}""")  # noqa: E501
        buffers = [np.array(array) for array in arrays.values()]
        pointers = (ctypes.c_void_p * len(buffers))(*(it.ctypes.data for it in buffers))
        for y, z in np.ndindex(*launch["grid"][1:]):
            counts = np.zeros((32, len(prices)), np.uint32)
            library.run(pointers, y, z, ctypes.c_void_p(counts.ctypes.data), len(prices))
            self.cycles += 32 * int(counts.max(axis=0) @ prices)
        return outputs


def expert_in(format: str) -> Expert:
    """One of the target's shape, or the nearest that the format allows. `affine4` and the like name a width too."""
    name, bits = ("affine", [int(format[6:])] * 3) if format.startswith("affine") else (format, [0] * 3)
    bits, hidden = [34, 36, 37] if name == "trellis" else bits, 640 + -640 % FORMAT_TABLE[name].weights
    shapes, group = ((hidden, 2560), (hidden, 2560), (2560, hidden)), 128 if name == "fp8" else 64
    encodings = [Encoding(name, *shape, width, group) for shape, width in zip(shapes, bits, strict=True)]
    if name != "lossless":
        return Expert(*random_slot(encodings, np.random.default_rng(0)))
    values = (mx.random.normal(shape, key=mx.random.key(0)).astype(mx.bfloat16) for shape in shapes)
    made = [lossless_matrix(np.array(it.view(mx.uint16))) for it in values]  # with as few exceptions as real weights
    starts, slot = np.cumsum([0, *(it.buffer.size for it in made)]).tolist(), mx.concatenate([it.buffer for it in made])
    return Expert(*(Matrix(slot, it.encoding, (start,)) for it, start in zip(made, starts, strict=False)))


def cycles_a_weight(format: str, rows: int = 1, activation_bits: int = 8, dense: bool = False) -> float:
    """For so many rows through an expert, or through its first two matrices as dense ones."""
    counter, expert, x = CycleCounter(), expert_in(format), mx.ones((rows, 2560))
    with emulated_metal(counter), patch.object(metal, "passes", lambda *_: True):
        try:
            if dense:
                assert metal_matmul.linears(x, expert[:2])
            else:
                metal_matmul.expert_mlp(x, Bank([expert]), [*range(rows)], [0] * rows, "silu", activation_bits)
        finally:
            metal.trusted.cache_clear()
    assert counter.cycles, f"{format} did not reach a kernel"
    return counter.cycles / (3 - dense) / (expert.gate.encoding.rows * 2560)


def cycles_in_a_prompt(format: str) -> float:
    """For a weight and a row. A tenth of the tile is padding, as for the target's experts in an 8K prompt."""
    return cycles_a_weight(format, 29) / 29
