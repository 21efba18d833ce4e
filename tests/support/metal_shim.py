"""Metal without a Mac.

The kernels are nearly C++, and `kernels/metal/shim.h` supplies the rest: a few types, and SIMD groups. This module
stands in for `mx.fast.metal_kernel` itself. It compiles the source that MLX writes, signature included, and runs every
thread of the grid that it is given. Everything above it is the code that a Mac runs, `mx.compile` too.

That tests arithmetic, indexing, argument order, launch geometry and what a compiled program captures. It says nothing
of Apple's compiler, of timing or of the GPU's memory model.
"""

import ctypes
import math
import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from firewing.ops import metal, metal_matmul
from firewing.ops.backend import using

MOST_BUFFERS, MOST_THREADS, LEAST_DEVICE_SIZE = 31, 1024, 8  # MLX makes a shorter input `constant`, not `device`
_METAL_KERNEL, _COMPILE = mx.fast.metal_kernel, mx.compile
_FLAGS = "-x c++ -std=c++14 -O1 -shared -fPIC -ffp-contract=off -fno-strict-aliasing"
_WARNINGS = "-Wall -Wno-unused-variable -Wdouble-promotion -Werror"
_TRAPS = "-fsanitize=alignment,shift,bounds -fsanitize-undefined-trap-on-error"


class Variant(NamedTuple):
    """All that a kernel's source depends on."""

    kernel: tuple[Any, ...]  # the arguments of `mx.fast.metal_kernel`
    inputs: tuple[tuple[mx.Dtype, tuple[int, ...]], ...]
    outputs: tuple[mx.Dtype, ...]
    template: tuple[tuple[str, Any], ...]


def variant_of(name: str, takes: Any, gives: Any, body: str, header: str, **launch: Any) -> Variant:
    inputs = tuple(
        (it.dtype, (LEAST_DEVICE_SIZE if it.size >= LEAST_DEVICE_SIZE else 1,)[: it.ndim]) for it in launch["inputs"]
    )
    kernel = name, tuple(takes), tuple(gives), body, header
    return Variant(kernel, inputs, tuple(launch["output_dtypes"]), tuple(launch["template"]))


def mlx_source(variant: Variant) -> str:
    """What MLX would hand to Apple's compiler. Inside an export it writes that without a GPU."""
    kernel, entries = _METAL_KERNEL(*variant.kernel), []
    options = dict(output_shapes=[(1,)] * len(variant.outputs), output_dtypes=variant.outputs, grid=(1, 1, 1))
    options |= dict(threadgroup=(1, 1, 1), template=list(variant.template))
    inputs = (mx.zeros(shape, dtype) for dtype, shape in variant.inputs)
    mx.export_function(entries.append, lambda *given: kernel(inputs=given, **options), *inputs)
    return next(it["arguments"][1] for it in entries if it.get("name") == "CustomKernel")


def _program(variant: Variant) -> str:
    """MLX's source without Metal's attributes, and a function that calls it for every thread of a grid."""
    header = variant.kernel[-1]
    text, _, instance = mlx_source(variant).removeprefix(header).partition("\ntemplate [[host_name")
    name = re.findall(r"decltype\((.*?)\)", instance) or re.findall(r"\[\[kernel]] void (\w+)", text)
    buffers = [f"{{({kind}*)buffers[{i}]}}" for kind, i in re.findall(r"(\w+)\* \w+ \[\[buffer\((\d+)", text)]
    arguments = ", ".join(buffers + re.findall(r" (\w+) \[\[\1]]", text))
    text = re.sub(r"const constant (\w+)\*", r"shim::Constant<\1>", re.sub(r"\[\[\w+(\(\d+\))?]]", "", text))
    return f"""{metal.source("shim.h")}\nusing namespace metal;\n{header}{text}
extern "C" int run(void** buffers, const uint* grid) {{
  return shim::run_grid(grid, [&](uint3 thread_position_in_grid, uint thread_index_in_simdgroup) {{
    {name[0]}({arguments});
  }});
}}"""


@cache
def _compiled(variant: Variant) -> Any:
    """The compiler is held to what Metal has: C++14, and no `double`. A misaligned load stops the process."""
    with tempfile.TemporaryDirectory() as folder:
        command = shlex.split(f"{os.environ.get('CXX', 'cc')} {_FLAGS} {_WARNINGS} {_TRAPS}")
        command += ["-", "-lm", "-o", f"{folder}/kernel.so"]  # `c++` would add its library, and a third to the time
        if (result := subprocess.run(command, input=_program(variant), text=True, capture_output=True)).returncode:
            raise RuntimeError(f"Unable to build the kernel:\n{result.stderr}")
        return ctypes.CDLL(command[-1]).run


MARGIN, _NUMPY = 256, {mx.float32: np.float32, mx.int32: np.int32}


def _between_margins(size: int, array: mx.array | None = None) -> np.ndarray:
    memory = np.full(size + 2 * MARGIN, 255, np.uint8)
    if array is not None:
        memory[MARGIN:-MARGIN] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return memory


def run_on_the_cpu(name: str, takes: list[str], gives: list[str], body: str, header: str, **launch: Any) -> Any:
    """One launch. Every buffer lies between margins of NaN, and the output starts as NaN.

    So a read outside an input or a value left unwritten spoils the result, and a write outside the output is seen.
    """
    grid, group, inputs = launch["grid"], launch["threadgroup"], launch["inputs"]
    assert len(takes + gives) <= MOST_BUFFERS and math.prod(group) <= MOST_THREADS and all(it.ndim for it in inputs)
    assert group[0] == metal.LANES and not any(size % each for size, each in zip(grid, group, strict=True))
    types, shapes = dict(zip(gives, launch["output_dtypes"], strict=True)), launch["output_shapes"]
    run = _compiled(variant_of(name, takes, gives, body, header, **launch))
    outputs = [_between_margins(4 * math.prod(shape)) for shape in shapes]
    buffers = [_between_margins(array.nbytes, array) for array in inputs] + outputs
    pointers = (ctypes.c_void_p * len(buffers))(*(memory.ctypes.data + MARGIN for memory in buffers))
    assert run(pointers, (ctypes.c_uint32 * 3)(*grid)), f"the lanes of {name} diverge at a sum"
    assert all((it[:MARGIN] == 255).all() and (it[-MARGIN:] == 255).all() for it in outputs), "a write outside"
    arrays = zip(outputs, types.values(), shapes, strict=True)
    return [mx.array(it[MARGIN:-MARGIN].view(_NUMPY[dtype]).reshape(shape)) for it, dtype, shape in arrays]


class _Trace(threading.local):
    launches: list[tuple[Callable[..., None], list[mx.array]]] | None = None  # while `mx.compile` traces


_trace = _Trace()


def run_or_trace(*kernel: Any, inputs: list[mx.array], **launch: Any) -> list[mx.array]:
    """A traced launch has no values yet. It is a node that depends on its inputs, over buffers that a replay fills."""
    if _trace.launches is None:
        return run_on_the_cpu(*kernel, inputs=inputs, **launch)
    outputs = list(zip(launch["output_shapes"], launch["output_dtypes"], strict=True))
    buffers = [mx.array(np.zeros((2, *shape), _NUMPY[dtype])) for shape, dtype in outputs]  # MLX inlines a lone value

    def fill(given: list[mx.array]) -> None:
        for buffer, values in zip(buffers, run_on_the_cpu(*kernel, inputs=given, **launch), strict=True):
            np.array(buffer, copy=False)[0] = values

    _trace.launches.append((fill, list(inputs)))
    return mx.depends([buffer[0] for buffer in buffers], list(inputs))


def compile_with_values(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The real `mx.compile`, which also returns each launch's inputs. They are evaluated in order, each launch is run
    on its own, and so the results flow through MLX's replayed graph. `function` runs only when MLX traces it."""

    def traced(*given: Any, **named: Any) -> Any:
        with patch.object(_trace, "launches", []) as launches:
            return function(*given, **named), launches

    compiled = _COMPILE(traced, **options)

    def replay(*given: Any, **named: Any) -> Any:
        if _trace.launches is not None:
            return function(*given, **named)
        results, launches = compiled(*given, **named)
        for fill, inputs in launches:
            fill(inputs)
        return tree_map(_copied, results) if launches else results

    return replay


def _copied(result: Any) -> Any:
    """Out of the buffers that the next replay fills."""
    return mx.array(np.array(result)) if isinstance(result, mx.array) else result


@contextmanager
def emulated_metal(run: Callable[..., list[mx.array]] = run_or_trace) -> Iterator[None]:
    """Use the Metal backend for the length of a block, with `run` in place of the GPU."""
    metal.kernel.cache_clear(), metal_matmul.plan_experts.cache_clear()
    try:
        with (
            patch("mlx.core.fast.metal_kernel", partial(partial, run)),
            patch("firewing.ops.backend.HAS_METAL", True),
            patch("mlx.core.compile", compile_with_values if run is run_or_trace else _COMPILE),
            using("metal"),
        ):
            yield
    finally:
        metal.kernel.cache_clear(), metal_matmul.plan_experts.cache_clear()
