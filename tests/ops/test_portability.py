"""Code for machines that are not this one: compiled for them, and where there is an emulator, run."""

import re
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from importlib.util import find_spec
from itertools import product

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES, ROOT
from matrices import INTEGER_FORMATS, check_integer_matmuls, some_variants
from metal_counts import CountingDevice, counting
from metal_shim import Variant, mlx_source, variant_of

import firewing
from firewing.ops import cases
from firewing.ops.blocks import packed_code_book
from firewing.ops.rowwise import KV_TYPES, kv_row_bytes
from firewing.ops.weights import FORMAT_TABLE, Matrix
from firewing.research import doctor

ZIG, HERE = [sys.executable, "-m", "ziglang"], ROOT / "tests/ops"
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
with_zig = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the ziglang package")
with_arm = pytest.mark.skipif(not all(map(shutil.which, (ARM_COMPILER, EMULATOR))), reason="needs an Arm emulator")


def metal_kernels(monkeypatch, tmp_path):
    """Each variant of a kernel that the doctor's cases and two models launch."""
    found, launch = {}, CountingDevice.launch

    def noting(device, *kernel, **it):
        found[variant_of(*kernel, **it)] = None
        return launch(device, *kernel, **it)

    monkeypatch.setattr(CountingDevice, "launch", noting)
    with counting():
        for _, case, given in list(doctor.checks_in(tmp_path))[:-1]:
            case(np.random.default_rng(0), *given)
        for name in ("qwen-small", "granite-small"):
            with firewing.load(FIXTURES / name) as model:
                model.generate(list(range(40)), max_tokens=3, ignore_eos=True, draft="none")
    return list(found)


def type_errors(variants):
    """Clang's, in MLX's sources of kernels with one header. Only Metal allows attributes on an instantiation."""
    (header,) = {it.kernel[-1] for it in variants}
    kernels = "".join(dict.fromkeys(mlx_source(it).removeprefix(header) for it in variants))
    program = (HERE / "spaces.h").read_text() + header + re.sub(r"\[\[host_name.*?\[\[kernel]]", "", kernels)
    command = [*ZIG, "clang", "-cc1", "-triple", "spir64", "-x", "clcpp", "-cl-std=clc++2021", "-fsyntax-only", "-w"]
    result = subprocess.run(command, input=program, text=True, capture_output=True)
    return result.returncode and result.stderr


@with_zig
def test_the_sources_that_mlx_would_compile_pass_a_type_check(monkeypatch, tmp_path):
    variants = metal_kernels(monkeypatch, tmp_path)
    shipped = {path.stem for path in (ROOT / "kernels/metal").glob("*.metal")}
    assert {it.kernel[0].split("_")[1] for it in variants} == shipped | {"fused"}
    assert not (errors := type_errors(variants)), errors


@with_zig
@pytest.mark.parametrize(
    ("body", "shape", "error"),
    [
        ("const device float* p = x;", (8,), ""),
        ("const device float* p = x;", (7,), "__constant"),  # MLX moves a short input
        ("thread const float* p = x;", (8,), "__global"),
        ("out[0] = x[0];", (), "subscripted"),  # and passes a scalar by reference
    ],
)
def test_the_type_check_sees_what_mlx_makes_of_a_launch(body, shape, error):
    variant = Variant(("k", ("x",), ("out",), body, ""), ((mx.float32, shape),), (mx.float32,), (("N", 1),))
    assert error in (errors := type_errors([variant]) or "") and bool(errors) == bool(error)


def sources_of_the_macs_build():
    listed = (ROOT / "kernels/CMakeLists.txt").read_text().partition("if(APPLE)\n  return()")
    assert listed[1] and not re.search(r"(?im)^\s*(include|add_subdirectory|file)\(", listed[0]), "a list elsewhere"
    return re.findall(r"[\w/]+\.(?:cpp|cc|c|mm)\b", listed[0])


@with_zig
@pytest.mark.parametrize("name", sources_of_the_macs_build())
def test_every_native_file_compiles_for_a_mac(name, tmp_path):
    flags = ["-target", "aarch64-macos.14.0", "-std=c++20", "-Wall", "-Werror", "-c", "-o", tmp_path / "out.o"]
    folders = pytest.importorskip("nanobind").include_dir(), sysconfig.get_path("include")
    subprocess.run([*ZIG, "c++", *flags, *(f"-isystem{it}" for it in folders), ROOT / "kernels" / name], check=True)
    assert (tmp_path / "out.o").read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")  # Mach-O, for arm64


class Neon:
    """The NEON kernels under the emulator, behind the signatures of the operations."""

    def __init__(self, folder, name):
        self.folder = folder
        flags = ["-std=c++20", "-O1", "-static", "-pthread", "-ffp-contract=off", f"-DFIREWING_SET={name}"]
        flags += ["-DFIREWING_NEON", *["-DFIREWING_NEONDOT", "-march=armv8.2-a+dotprod"] * (name == "neondot")]
        command = [ARM_COMPILER, *flags, f"-I{ROOT}/kernels/cpu", HERE / "one_kernel.cpp", "-o", folder / "run"]
        subprocess.run(command, check=True)

    def words(self, value):
        if isinstance(value, Matrix):
            e, offsets = value.encoding, (*value.offsets, 0, 0)[:3]
            about = FORMAT_TABLE[e.format].number, e.rows, e.cols, FORMAT_TABLE[e.scale_format].number, e.bits, e.group
            (book := self.folder / e.format).write_bytes(packed_code_book(e.format))
            return [*about, book, *offsets, *self.words(value.buffer)]
        if np.isscalar(value):
            return [float(value)]
        np.array(value).tofile(file := self.folder / f"{id(value)}.bin")
        return [file]

    def run(self, name, given, *shapes, whole=0):
        outputs = [np.full(shape, -9, np.int32 if i < whole else np.float32) for i, shape in enumerate(shapes)]
        words = [word for value in (*given, *outputs) for word in self.words(value)]
        subprocess.run([EMULATOR, self.folder / "run", name, *map(str, words)], check=True)
        return [np.fromfile(self.folder / f"{id(it)}.bin", it.dtype).reshape(it.shape) for it in outputs]

    def linears(self, x, matrices):
        return [self.linear(x, it) for it in matrices]

    def linear(self, x, matrix):
        return self.run(
            "linear", (x, len(x), matrix, matrix.activation_bits % 32 // 8), (len(x), matrix.encoding.rows)
        )[0]

    def quantize_kv(self, x, bits):
        count, shape = x.size // x.shape[-1], (*x.shape[:-1], kv_row_bytes(x.shape[-1], bits) // 4)
        (words,) = self.run("cache_rows", (x, count, 1, x.shape[-1], bits, 0), shape, whole=1)
        return mx.array(words).view(KV_TYPES[bits])

    def matrix_rows(self, matrix, ids):
        return self.run("matrix_rows", (matrix, ids, len(ids)), (len(ids), matrix.encoding.cols))[0]

    def expert_mlp(self, x, bank, rows, chosen):
        return self.run("expert_mlp", (x, *bank.experts[0], rows, chosen, len(rows), 0, 0), x.shape)[0]

    def route(self, logits, top, normalize):
        return self.run("route", (logits, *logits.shape, top, normalize), *[(len(logits), top)] * 2, whole=1)

    def attention(self, listed, q, keys, values, visible, scale, sinks=None):
        sizes = *q.shape[:2], *keys.shape[:2], q.shape[2], listed * visible.shape[1], 8 * keys.itemsize
        sinks = mx.full(q.shape[1], -mx.inf) if sinks is None else sinks
        return self.run("attention", (q, keys, values, visible, *sizes, scale, sinks), q.shape)[0]

    def select_keys(self, q, blocks, first, size, top):
        given = q, blocks, *q.shape, first, size, top
        return self.run("select_keys", given, (len(q), (top + 1) * size - 1), whole=1)[0]

    def gated_delta(self, q, k, v, decay, beta, state):
        sizes = *q.shape[:2], *state.shape
        return self.run("gated_delta", (q, k, v, decay, beta, state, *sizes), v.shape, state.shape)


@with_arm
@pytest.mark.parametrize("instruction_set", ["neon", "neondot"])
def test_the_neon_kernels_meet_their_definitions(tmp_path, monkeypatch, instruction_set):
    neon, random = Neon(tmp_path, instruction_set), np.random.default_rng(0)
    for name in INTEGER_FORMATS:
        for variant, bits in product(some_variants(name)[:6], (8, 16)):
            check_integer_matmuls(neon.linear, 4, name, variant, bits, random, 7, int(random.integers(1, 20)), 700)
    for name in ("linears", "matrix_rows", "expert_mlp", "route", "quantize_kv", "select_keys", "gated_delta"):
        monkeypatch.setattr(doctor, name, getattr(neon, name))
    for listed, name in enumerate(("span_attention", "sparse_attention")):
        monkeypatch.setattr(doctor, name, partial(neon.attention, listed))
    checks = [check for check in doctor.checks_in(tmp_path) if check[0] not in ("mixing", "a whole model")]
    errors = {name: cases.difference(case(random, *given)) for name, case, given in checks}
    x, gain = (mx.array(random.normal(size=shape)) for shape in ((3, 67), 67))
    (normed,) = neon.run("norm", (x, 3, 67, gain, 67, 67, 0.1), x.shape)
    (gated,) = neon.run("activate", (x, x, x.size, 0), x.shape)
    errors["rows"] = cases.difference([(normed, mx.fast.rms_norm(x, gain, 0.1)), (gated, x * x * mx.sigmoid(x))])
    assert len(errors) >= 18 and max(errors.values()) < cases.TOLERANCE, errors
