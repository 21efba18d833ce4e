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
from standalone import Standalone

import firewing
from firewing.ops import cases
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
    for header in {it.kernel[-1] for it in variants}:  # they differ in their code books
        assert not (errors := type_errors([it for it in variants if it.kernel[-1] == header])), errors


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


@with_arm
@pytest.mark.parametrize("instruction_set", ["neon", "neondot"])
def test_the_neon_kernels_meet_their_definitions(tmp_path, monkeypatch, instruction_set):
    flags = ["-DFIREWING_NEON", *["-DFIREWING_NEONDOT", "-march=armv8.2-a+dotprod"] * (instruction_set == "neondot")]
    neon, random = Standalone(tmp_path, [ARM_COMPILER, "-O1", "-static", *flags], [EMULATOR]), np.random.default_rng(0)
    for name in INTEGER_FORMATS:
        for variant, bits in product(some_variants(name)[:6], (8, 16)):
            check_integer_matmuls(neon.linear, 4, name, variant, bits, random, 7, int(random.integers(1, 20)), 700)
    for name in ("linear", "matrix_rows", "expert_mlp", "route", "quantize_kv", "select_keys", "gated_delta"):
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
