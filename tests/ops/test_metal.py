"""The Metal sources, compiled as C++ and run through the code that a Mac runs. On a Mac, the GPU itself.

The matmuls are tested in each weight format in `tests/storage/test_formats.py`.
"""

import warnings
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES
from hypothesis import given
from hypothesis import strategies as st
from metal_shim import emulated_metal

import firewing
from firewing.api.model import engine_of
from firewing.engine.generate import forward
from firewing.ops import backend, cases, fusing
from firewing.ops import metal as metal_launch
from firewing.ops.attention import gated_delta, select_keys, span_attention, sparse_attention
from firewing.ops.backend import using
from firewing.ops.fusing import run_fused
from firewing.ops.matmul import linear, matrix_rows
from firewing.ops.metal import trusted
from firewing.ops.metal_matmul import GATES, launch_linears, placed
from firewing.ops.mixture import expert_mlp, mix, route
from firewing.ops.rowwise import activate, l2_norm
from firewing.ops.weights import CODEBOOK, ROUNDED_CODEBOOK, Bank, Encoding, Expert, matrix_of
from firewing.storage.formats.table import FORMATS
from firewing.storage.policy import LEAST_SLOTS


@contextmanager
def metal():
    """A kernel that fails its own check is an error here, since the fallback would pass."""
    with using("metal") if backend.HAS_METAL else emulated_metal(), warnings.catch_warnings(action="error"):
        yield


def test_a_bf16_matmul_from_the_metal_source():
    random = np.random.default_rng(0)
    values, x = mx.array(random.normal(size=(7, 328))).astype(mx.bfloat16), mx.array(random.normal(size=(1, 328)))
    with metal():
        (found,) = launch_linears(x, [matrix_of(values)], tile=1)
    assert (
        np.abs(np.array(found) - np.array(x, np.float64) @ np.array(values.astype(mx.float32), np.float64).T).max()
        < 2e-5
    )


@pytest.mark.parametrize(("name", "slots"), [("qwen-small", LEAST_SLOTS), ("qwen-small", 99), ("granite-small", 14)])
@pytest.mark.slow
def test_a_whole_model_agrees_with_transformers_and_every_method_is_fused(name, slots):
    golden, found = np.load(FIXTURES / name / "golden.npz"), []
    with metal(), firewing.load(FIXTURES / name) as model:
        engine = engine_of(model)
        engine.memory.slot_limit, state = slots, engine.network.new_state()
        for ids in np.split(golden["ids"][:44], range(38, 44)):
            found.append(np.array(engine.network.logits(forward(engine, ids.tolist(), state).streams)))
        kept = [vars(module).get("programs", {}) for module in engine.network.modules()]
        programs = [program for methods in kept for shapes in methods.values() for program in shapes.values()]
    assert np.abs(np.concatenate(found) - golden["logits"][:44]).max() < 2e-3
    assert len(programs) >= 9 and all(programs)


@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        (cases.route_case, (route, 10, True)),
        (cases.route_case, (route, 40, False)),
        (cases.mix_case, (mix, False)),
        (cases.attention_case, (span_attention, False, 200, 5)),
        (cases.attention_case, (span_attention, False, 64, 8, True)),
        (cases.attention_case, (span_attention, False, 512, 2, True)),
        (cases.attention_case, (sparse_attention, True, 20, 6)),
        (cases.delta_case, (gated_delta, 2, 6, 9)),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_the_other_operations(case, arguments):
    with metal():
        assert cases.difference(case(np.random.default_rng(1), *arguments)) < 1e-5


@given(seed=st.integers(0, 2**32), first=st.integers(0, 290), size=st.integers(1, 5), top=st.integers(1, 70))
def test_keys_are_chosen_as_by_a_sort(seed, first, size, top):
    random = np.random.default_rng(seed)
    q, blocks = (mx.array(random.integers(-1, 2, shape), mx.float32) for shape in ((4, 2, 3), (300, 3)))
    with metal():
        found = select_keys(q, blocks, first, size, top)
    with using("mlx"):
        assert mx.array_equal(found, select_keys(q, blocks, first, size, top))


STEPS = [
    lambda a, b: a * 0.5 - b[:, :1],
    lambda a, b: activate(a, "softplus", times=b),
    lambda a, b: l2_norm(a, 1e-6) + b.max(axis=1, keepdims=True),
    lambda a, b: l2_norm(a.reshape(-1, 2, 48), 1e-6).reshape(a.shape),  # some lanes of a group need another sum
    lambda a, b: a.reshape(-1, 3, 32).swapaxes(1, 2).reshape(a.shape),
    lambda a, b: mx.concatenate([mx.split(a, [7, 55], axis=1)[1], b[:, ::-2]], axis=1),
    lambda a, b: b,
    lambda a, b: mx.sin(a) + b,  # which cannot be fused
]


@pytest.mark.parametrize("seed", range(8))
def test_any_fused_kernel_gives_what_mlx_does(seed):
    steps, programs = np.random.default_rng(seed).permutation(len(STEPS) - (seed > 0))[: 4 if seed else None], {}

    def work(a, b):
        for step in steps:
            a, b = STEPS[step](a, b), a
        return a, b

    with metal():
        for a, b in mx.random.normal((2, 2, 1 + seed % 3, 96), key=mx.random.key(seed)):
            assert cases.difference(list(zip(run_fused(programs, work, a, b), work(a, b), strict=True))) < 1e-5
    assert [bool(program) for program in programs.values()] == [seed > 0]


def test_a_wrong_fused_kernel_gives_way_to_mlx(monkeypatch):
    monkeypatch.setitem(fusing.FORMULAS, "Add", "{} - {}")
    with metal(), pytest.warns(RuntimeWarning, match="is wrong by"):
        found = [run_fused(programs, lambda x: x + 3, mx.ones((1, 11))) for programs in [{}] * 2]
    fusing.fuse.cache_clear()
    assert mx.stack(found).min() == 4


def test_a_kernel_that_does_not_compile_gives_way_to_mlx(monkeypatch):
    (matrix,), x = cases.random_slot([Encoding("lossless", 8, 64)], np.random.default_rng(0)), mx.ones((1, 64))
    with using("mlx"):
        expected = linear(x, matrix)
    monkeypatch.setattr(metal_launch, "source", lambda name: "not a program")
    trusted.cache_clear()
    with emulated_metal(), pytest.warns(RuntimeWarning, match="does not run"):
        assert mx.array_equal(linear(x, matrix), expected)
    trusted.cache_clear()


@pytest.mark.parametrize(("bits", "codebook"), [(32, CODEBOOK), (8, ROUNDED_CODEBOOK)], ids=["float32", "auto"])
def test_every_window_of_the_trellis_has_its_level(bits, codebook):
    body = f"for (uint w = 0; w < 4096u; ++w) out[w] = 256.0f * firewing::trellis_level<{int(bits < 32)}>(float(w));"
    with metal():
        (found,) = metal_launch.launch("levels", {"unused": metal_launch.words()}, {"out": [4096]}, (1, 1), body=body)
    assert np.abs(np.array(found) - codebook).max() < 1e-4 and np.abs(codebook - CODEBOOK).max() <= 1.5


def test_only_auto_precision_rounds_the_trellis():
    random, shapes = np.random.default_rng(0), ((64, 128), (64, 128), (128, 64))
    bank = Bank([Expert(*cases.random_slot([Encoding("trellis", *it, 36, 64) for it in shapes], random))])
    given = mx.array(random.normal(size=(1, 128))), bank, mx.array([0]), mx.array([0]), "silu"
    with using("mlx"):
        expected = expert_mlp(*given)
    with metal():
        exact, rounded = (cases.difference([(expert_mlp(*given, bits), expected)]) for bits in (32, 8))
    assert exact < 1e-5 < rounded < 0.02


@pytest.mark.parametrize("name", ["affine", "trellis", "q4_k", "lossless"])
def test_a_prompts_experts_take_two_launches_for_each_twelve_and_are_never_dequantized(name, monkeypatch):
    random, launched, launch = np.random.default_rng(0), [], metal_launch.Launch.__call__
    encodings = [Encoding(name, 256, 256, *FORMATS[name].variants[0])] * 3
    bank, x = (
        Bank([Expert(*cases.random_slot(encodings, random)) for _ in range(14)]),
        mx.array(random.normal(size=(50, 256))),
    )
    pairs = [
        mx.array(it, mx.int32) for it in (random.integers(50, size=90), random.permutation([*range(14), *[3] * 76]))
    ]
    with using("mlx"):
        expected = expert_mlp(x, bank, *pairs)
    with metal():
        expert_mlp(x, bank, *pairs)  # the self-check
        monkeypatch.setattr(
            metal_launch.Launch, "__call__", lambda *it: launched.append(it[0].kernel[0]) or launch(*it)
        )
        assert cases.difference([(expert_mlp(x, bank, *pairs), expected)]) < 1e-5
    assert launched == ["experts"] * 4


@pytest.mark.parametrize("gate", ["silu", "gelu_tanh", "clamped_swiglu"])
def test_no_gate_hides_a_nan(gate):
    body = f"for (uint i = 0; i < 2u; ++i) out[i] = firewing::gated<{GATES[gate]}>(x[i], x[1u - i]);"
    with metal():
        (found,) = metal_launch.launch("gate", {"x": mx.array([np.nan, 1] * 4)}, {"out": [2]}, (1, 1), body=body)
    assert mx.isnan(found).all()


@pytest.mark.filterwarnings("error")
def test_experts_of_mixed_kinds_with_any_pairs(monkeypatch):
    """Fourteen have one kind. A pair gives the same bits alone, and GGUF's MXFP4 has an order of columns of its own."""
    monkeypatch.setattr(metal_launch, "passes", lambda *_: True)
    random, shapes = np.random.default_rng(0), ((32, 160), (32, 160), (160, 32))
    names = random.permutation(["mxfp4_gguf"] * 14 + ["bf16"] * 2).tolist()
    bank = Bank([Expert(*cases.random_slot([Encoding(name, *it) for it in shapes], random)) for name in names])
    x = mx.array(random.normal(size=(16, 160)))
    for more in ([3] * 9 + [4] * 2, [3] * 40):
        chosen = random.permutation([*range(16), *more]).tolist()
        rows = random.integers(16, size=len(chosen)).tolist()
        with using("mlx"):
            expected, weights = expert_mlp(x, bank, rows, chosen), bank.experts[names.index("mxfp4_gguf")].gate
        with metal():
            assert cases.difference([(found := expert_mlp(x, bank, rows, chosen), expected)]) < 1e-5
            assert len(more) > 16 or mx.array_equal(expert_mlp(x, bank, rows[-2:-1], chosen[-2:-1]), found[-2:-1])
            assert mx.array_equal(matrix_rows(weights, mx.arange(32)), weights.values())
    trusted.cache_clear()


@pytest.mark.parametrize("shape", [(9, 320), (70, 1024), (13, 2048), (5, 4352)])
def test_teams_of_every_size(shape):
    random = np.random.default_rng(0)
    (matrix,), x = (
        cases.random_slot([Encoding("affine", *shape, 4, 64)], random),
        mx.array(random.normal(size=(3, shape[1]))),
    )
    assert 2 ** placed(matrix).place[3] == {320: 4, 1024: 8, 2048: 16, 4352: 32}[shape[1]]
    with metal():
        found = linear(x, matrix)
    assert cases.difference([(found, np.array(x) @ np.array(matrix.values()).T)]) < 1e-5
