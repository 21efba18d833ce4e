"""What every weight format must do, in every backend. Then what is particular to each encoder."""

import re
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from conftest import DISTINCT_BACKENDS
from hypothesis import given
from hypothesis import strategies as st
from matrices import assert_close, lossless_matrix, random_matrices, some_variants, whole
from metal_shim import emulated_metal

from firewing.checkpoint.gguf import READ_TYPES
from firewing.checkpoint.headers import block_of
from firewing.loading.layout import format_name, laid_out
from firewing.ops import metal, metal_matmul, weights
from firewing.ops.backend import HAS_METAL, backends, extension, queue_limit, using
from firewing.ops.blocks import BLOCK_TYPES
from firewing.ops.cases import difference, random_slot
from firewing.ops.matmul import combine_rows, linear, linears, matrix_rows
from firewing.ops.mixture import expert_mlp
from firewing.ops.weights import (
    FORMAT_TABLE,
    Bank,
    Encoding,
    Expert,
    matrix_from_parts,
    matrix_of,
    random_parts,
)
from firewing.storage.compressed import Segment, compress, expand, segments
from firewing.storage.formats.affine import affine_matrix, quantize
from firewing.storage.formats.format import GGUF_FORMATS, WeightFormat
from firewing.storage.formats.lossless import write_lossless
from firewing.storage.formats.table import FORMATS
from firewing.storage.rows import matrix_of_rows

NAMES = [name for name in FORMATS if name != "bytes"]
IN_BLOCKS = [*weights.MICROSCALED, *BLOCK_TYPES]  # these share all but their decoders, and so share the costly tests
every_format = pytest.mark.parametrize("name", NAMES)
other_formats = pytest.mark.parametrize("name", [name for name in NAMES if name not in IN_BLOCKS])
every_backend_but_metal = pytest.mark.parametrize("kernels", [name for name in DISTINCT_BACKENDS if name != "metal"])
seeds, counts, sizes = st.integers(0, 2**32), st.integers(1, 20), st.integers(1, 300) | st.just(256)


def test_every_line_of_the_table_has_its_class_and_its_mlx_decoder():
    assert set(NAMES) == set(weights.MLX_DECODERS) == set(FORMAT_TABLE)
    assert {format.name for format in GGUF_FORMATS} == set(BLOCK_TYPES)
    assert set(READ_TYPES) == {"F32", "F16", "BF16", *(format.dtype for format in GGUF_FORMATS)}


@pytest.mark.skipif(not extension(), reason="needs the CPU kernels")
def test_the_cpu_kernels_agree_on_every_number_and_block_size():
    built = {name: (number, *block) for number, (name, *block) in enumerate(extension().formats())}
    assert built == {name: info[:3] for name, info in FORMAT_TABLE.items()}, "Install Firewing again."


def test_metal_agrees_on_every_number_and_gguf_block_size():
    expected = {"kNoMatrix": len(FORMAT_TABLE)}
    for name, info in FORMAT_TABLE.items():
        expected[f"k_{name}"] = info.number
        if info.gguf_type:
            expected |= {f"Block<k_{name}>::kWeights": info.weights, f"Block<k_{name}>::kBytes": info.size}
    kind = f"Kind<{metal_matmul.Kind(name, 48, 'f16').number()}>"
    expected |= {f"{kind}::kFormat": info.number, f"{kind}::kBits": 48, f"{kind}::kScales": FORMAT_TABLE["f16"].number}
    body = "using namespace firewing;" + "".join(f"out[{i}] = int({it});" for i, it in enumerate(expected))
    with using("metal") if HAS_METAL else emulated_metal():
        (found,) = metal.launch("table", {"unused": metal.words()}, {"out": [len(expected)]}, (1, 1), ["out"], body)
    assert dict(zip(expected, found.tolist(), strict=True)) == expected


def test_the_gguf_package_agrees_on_every_block_size():
    for info in (info for info in FORMAT_TABLE.values() if info.gguf_type):
        assert block_of(info.gguf_type) == (info.weights, info.size)


def check_matmuls(kernels, name, variant, random, counts, rows, cols):
    (matrix,), (values,) = random_matrices(name, variant, random, (rows, whole(name, variant, cols)))
    for count in counts:
        x = random.standard_normal((count, values.shape[1]), np.float32)
        matmul = linear(mx.array(x), matrix)
        assert_close(matmul, x @ values.T, np.abs(x) @ np.abs(values).T)
        if kernels not in ("mlx", "metal"):
            assert mx.array_equal(linear(mx.array(x[-1:]), matrix), matmul[-1:])
    slack = 0 if FORMATS[name].plain else 1e-6
    for ids in ([rows - 1], random.permutation([0, *range(rows)])):
        np.testing.assert_allclose(matrix_rows(matrix, mx.array(ids, mx.int32)), values[ids], slack, slack)
    assert matrix_rows(matrix, mx.array([], mx.int32)).shape == (0, values.shape[1])
    shares = random.random((3, rows), np.float32)
    assert_close(combine_rows(mx.array(shares), matrix), shares @ values, shares @ np.abs(values))


def check_experts(name, variant, random, count, pairs, width, hidden):
    width, hidden = (whole(name, variant, size) for size in (width, hidden))
    experts = [
        random_matrices(name, variant, random, (hidden, width), (hidden, width), (width, hidden)) for _ in range(count)
    ]
    x, expected, size = random.standard_normal((5, width), np.float32), [], []
    rows, chosen = (random.integers(limit, size=pairs, dtype=np.int32) for limit in (5, count))
    for row, (gate, up, down) in zip(x[rows], (experts[number][1] for number in chosen), strict=True):
        opened, reach = gate @ row * (1 + np.tanh(gate @ row / 2)) / 2, np.abs([gate, up]) @ np.abs(row)
        expected.append(down @ (opened * (up @ row)))
        size.append(np.abs(down) @ (reach[0] * np.abs(up @ row) + reach[1] * np.abs(opened)))
    bank = Bank([Expert(*matrices) for matrices, _ in experts])
    found = expert_mlp(mx.array(x), bank, mx.array(rows), mx.array(chosen))
    assert_close(found, expected, np.array(size))


@every_backend_but_metal
@other_formats
@given(seed=seeds, count=counts, rows=sizes, cols=sizes)
def test_matmuls_and_rows_of_any_shape(kernels, name, seed, count, rows, cols):
    random, variants = np.random.default_rng(seed), FORMATS[name].variants
    with using(kernels):
        check_matmuls(kernels, name, variants[random.integers(len(variants))], random, [count], rows, cols)


@every_backend_but_metal
@every_format
def test_every_variant(kernels, name):
    with using(kernels):
        for variant in FORMATS[name].variants:
            check_matmuls(kernels, name, variant, np.random.default_rng(0), [1, 9, *[7] * (name in IN_BLOCKS)], 37, 333)


@every_backend_but_metal
@other_formats
@given(seed=seeds, pairs=st.integers(1, 30), width=st.integers(1, 70), hidden=st.integers(1, 70))
def test_experts_of_any_shape(kernels, name, seed, pairs, width, hidden):
    random, variants = np.random.default_rng(seed), FORMATS[name].variants
    with using(kernels):
        check_experts(name, variants[random.integers(len(variants))], random, 3, pairs, width, hidden)


@every_backend_but_metal
@given(name=st.sampled_from(IN_BLOCKS), seed=seeds, count=counts, rows=st.integers(1, 70), cols=st.integers(1, 1400))
def test_blocks_of_any_shape(kernels, name, seed, count, rows, cols):
    with using(kernels):
        check_matmuls(kernels, name, (), random := np.random.default_rng(seed), [count], rows, cols)
        check_experts(name, (), random, 2, count, cols % 70 + 1, rows)


@every_format
def test_the_mlx_backend_decodes_in_tiles(name):
    with using("mlx"), queue_limit(4 * 7 * 128):
        for seed in range(4):
            check_matmuls("mlx", name, FORMATS[name].variants[0], np.random.default_rng(seed), [3], 50, 128)


@pytest.mark.parametrize("name", ["iq2_xxs", "iq3_xxs"])  # whose decoders hold the most
def test_the_mlx_backend_decodes_within_the_four_queues_of_the_memory_plan(name):
    matrix = matrix_from_parts(e := Encoding(name, 1024, 1024), *random_parts(e, np.random.default_rng(0)))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with using("mlx"), queue_limit(2**20):
        mx.eval(linear(mx.ones((1, 1024)), matrix), combine_rows(mx.ones((1, 1024)), matrix))
        assert mx.get_peak_memory() - before <= 4 * 2**20
        rows = np.array(matrix_rows(matrix, mx.arange(1023, -1, -4)))
    assert mx.get_peak_memory() - before <= 4 * 2**20
    assert np.array_equal(rows, matrix.values()[::-4])


def in_fours(items):
    """As many as one Metal kernel takes, since each is a compilation."""
    return [items[i : i + 4] for i in range(0, len(items), 4)]


@pytest.mark.parametrize("name", [*(name for name in NAMES if name not in IN_BLOCKS), "q6_k"])
@pytest.mark.filterwarnings("error")  # a kernel that fails its own check warns, and the fallback would pass
def test_metal(name, monkeypatch):
    """Each variant is a compilation, so all but the first take only the matmul of a few rows."""
    random, (first, *others) = np.random.default_rng(1), some_variants(name)
    kernel, launched = metal.Launch.__call__, set()
    monkeypatch.setattr(metal.Launch, "__call__", lambda it, given: launched.add(it.kernel[0]) or kernel(it, given))
    with using("metal") if HAS_METAL else emulated_metal():
        check_matmuls("metal", name, first, random, [1, 6, 40], 37, 568)
        check_matmuls("metal", name, first, random, [2], 5, 13)
        for pairs in (1, 40):
            check_experts(name, first, random, 15, pairs, 128, 64)
        for variants in in_fours(others):
            made = [random_matrices(name, variant, random, (37, 640)) for variant in variants]
            x = random.standard_normal((6, 640), np.float32)
            for matmul, (_, (values,)) in zip(linears(mx.array(x), [it for (it,), _ in made]), made, strict=True):
                assert_close(matmul, x @ values.T, np.abs(x) @ np.abs(values).T)
    assert name == "f32" or launched >= {"linear", "experts"}


@pytest.mark.parametrize("names", in_fours(IN_BLOCKS), ids="+".join)
@pytest.mark.filterwarnings("error")
def test_metal_decodes_every_block(names):
    """Rows of the identity pick out each place in a block. The shim traps a bad index, and a misaligned load."""
    random = np.random.default_rng(2)
    x, made = (
        random.standard_normal((1, 768), np.float32),
        [random_matrices(name, (), random, (9, 768)) for name in names],
    )
    matrices = [matrix for (matrix,), _ in made]
    with using("metal") if HAS_METAL else emulated_metal():
        found = metal_matmul.linears(mx.array(x), matrices)
        each = metal_matmul.launch_linears(mx.eye(768)[::3], matrices, 1)
        for matmul, transposed, (_, (values,)) in zip(found, each, made, strict=True):
            assert_close(matmul, x @ values.T, np.abs(x) @ np.abs(values).T)
            assert np.array_equal(transposed.T, values[:, ::3])
        for damage in (0, 255, None):
            spoilt = metal_matmul.linears(mx.array(x), [with_ends_damaged(it, damage, random) for it in matrices])
            assert all(mx.array_equal(a[:, 3:6], b[:, 3:6]) for a, b in zip(spoilt, found, strict=True))


def with_ends_damaged(matrix, byte, random):
    """Only the middle of each part is kept. The rest of the buffer is that byte, or else noise."""
    data = np.array(matrix.buffer)
    spoilt = random.integers(256, size=data.size, dtype=np.uint8) if byte is None else np.full_like(data, byte)
    for at, size in zip(matrix.offsets, FORMATS[matrix.encoding.format].part_sizes(matrix.encoding), strict=True):
        spoilt[at + size // 3 : at + size * 3 // 4] = data[at + size // 3 : at + size * 3 // 4]
    return replace(matrix, buffer=mx.array(spoilt))


@pytest.mark.filterwarnings("error")
def test_a_metal_kernel_has_the_code_books_of_its_own_matrices_and_no_others(monkeypatch):
    random, books, launch = np.random.default_rng(0), [], metal.Launch.__call__

    def noting(it, given):
        books.append(re.findall(r" BOOK\((\w+)", it.kernel[-1]))
        return launch(it, given)

    expert = Expert(*random_slot([Encoding(name, 256, 256) for name in ("iq2_xs", "iq1_m", "q2_k")], random))
    given = mx.array(random.normal(size=(1, 256))), Bank([expert]), [0], [0]
    with using("mlx"):
        expected = expert_mlp(*given)
    monkeypatch.setattr(metal.Launch, "__call__", noting)
    with using("metal") if HAS_METAL else emulated_metal():
        assert difference([(expert_mlp(*given), expected)]) < 1e-5
        assert np.array_equal(all_rows(expert.up), expert.up.values())
    assert books[:2] == [["iq1_m", "iq2_xs"], []] and books[-1] == ["iq1_m"]


@every_backend_but_metal
def test_matrices_of_any_formats_share_an_input_and_an_expert(kernels):
    random, names = np.random.default_rng(3), ["q4_k", "bf16", "mxfp4", "trellis", "q8_0"]
    made = [random_matrices(name, FORMATS[name].variants[0], random, (256, 256)) for name in names]
    matrices, values = ([it[side][0] for it in made] for side in (0, 1))
    x, trios = random.standard_normal((7, 256)), [(0, 1, 2), (3, 4, 0), (2, 3, 4), (4, 0, 3)]
    rows, chosen, expected = np.arange(7), np.arange(7) % 4, []
    for row, (gate, up, down) in zip(x, ([values[i] for i in trios[n]] for n in chosen), strict=True):
        expected.append(down @ (np.tanh(gate @ row) * (up @ row)))
    with using(kernels):
        bank = Bank([Expert(*(matrices[i] for i in trio)) for trio in trios])
        found = expert_mlp(mx.array(x), bank, mx.array(rows, mx.int32), mx.array(chosen, mx.int32), "tanh")
        shared = zip(linears(mx.array(x), matrices), (x @ it.T for it in values), strict=True)
        assert difference([(found, expected), *shared]) < 1e-5


@pytest.mark.parametrize("format", GGUF_FORMATS, ids=lambda format: format.name)
def test_a_block_is_what_the_gguf_package_decodes(format):
    gguf, e = pytest.importorskip("gguf"), Encoding(format.name, 40, 512)
    (blocks,) = random_parts(e, np.random.default_rng(0))
    theirs = gguf.dequantize(blocks.reshape(40, -1), gguf.GGMLQuantizationType[format.dtype])
    with using(backends()[0]):
        assert np.array_equal(format.decode(e, blocks), theirs)
        assert np.array_equal(all_rows(matrix_from_parts(e, blocks)), theirs)


@pytest.mark.parametrize("kernels", dict.fromkeys([*DISTINCT_BACKENDS, "metal"]))
@pytest.mark.parametrize("mode", ["nvfp4", "mxfp8"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_scale_of_a_mode_meets_every_code_and_a_damaged_one_spoils_only_its_row(kernels, mode):
    """Scales so far out that float32 overflows or is subnormal are left to each backend."""
    format, e, every = FORMATS[mode], Encoding(mode, 256, 256), np.arange(256, dtype=np.uint8)
    codes = np.resize(every, (256, 32 * format.bits))
    codes[1:][codes[1:] % 128 == 127] = 0
    scales = every.repeat(256 // format.group).reshape(256, -1)
    values, matrix = format.decode(e, codes, scales), matrix_from_parts(e, codes, scales)
    theirs = mx.dequantize(mx.array(codes).view(mx.uint32), mx.array(scales), mode=mode, dtype=mx.float32)
    assert np.array_equal(values, theirs, equal_nan=True)
    x, damaged = np.random.default_rng(0).standard_normal((1, 256), np.float32), np.isnan(values).any(axis=1)
    sound = ~damaged if mode == "nvfp4" else slice(30, 230)
    with emulated_metal() if kernels == "metal" and not HAS_METAL else using(kernels):
        found = np.array(linear(mx.array(x), matrix))
    assert damaged.sum() == 2 and not np.isfinite(found[:, damaged]).any()
    assert_close(found[:, sound], x @ values[sound].T.astype(float), np.abs(x) @ np.abs(values[sound].T))


def is_writable(format):
    return type(format).encode is not WeightFormat.encode or type(format).write is not WeightFormat.write


@pytest.mark.parametrize("name", [name for name in NAMES if is_writable(FORMATS[name])])
@given(seed=seeds, rows=st.integers(3, 40), cols=sizes, pieces=st.integers(1, 3))
def test_what_is_written_in_pieces_is_found_and_decoded(name, seed, rows, cols, pieces):
    random, format, cols = np.random.default_rng(seed), FORMATS[name], cols + -cols % 64
    values = (random.integers(64, 128, (rows, cols)) * random.choice([-1, 1], (rows, cols)) / 1024).astype(np.float32)
    bits = random.choice([variant[0] if variant else 0 for variant in format.variants])
    e = format.encoding_for(Encoding("bf16", rows, cols), FORMATS["bf16"], int(bits)) or Encoding(name, rows, cols)
    source = [matrix_of(mx.array(some).astype(mx.bfloat16)) for some in np.array_split(values, pieces)]
    assert format.write(out := BytesIO(), e, source)
    (stored,), data = laid_out(Path(), 0, [format_name(e), out.tell()], [(rows, cols)]), out.getvalue()
    found = format.decode(stored.encoding, *(np.frombuffer(data, np.uint8, size, at) for _, at, size in stored.parts))
    error = np.std(found - values) if name == "trellis" else np.abs(found - values).max()  # its errors are normal
    assert error <= (0 if format.plain else 0.52 * np.ptp(values) / (2 ** format.width(e) - 1))


@pytest.mark.parametrize(
    "name", [n for n in NAMES if FORMATS[n].row_sizes(Encoding(n, 1, 256, *FORMATS[n].variants[0]))]
)
def test_a_row_of_a_table_is_decoded_from_its_own_bytes(name):
    format, e = FORMATS[name], Encoding(name, 9, 256, *FORMATS[name].variants[-1])
    own = [part.ravel().view(np.uint8) for part in random_parts(e, np.random.default_rng(0))][
        : len(format.row_sizes(e))
    ]
    values = format.decode(e, *own, *(part.ravel() for part in format.shared_parts(e)))
    rows = np.hstack([part.reshape(9, size) for part, size in zip(own, format.row_sizes(e), strict=True)])
    np.testing.assert_allclose(all_rows(matrix_of_rows(rows[[7, 2]], e)), values[[7, 2]], 1e-6, 1e-6)


def weight_words(random, rows, cols, odd=0.0):
    """BF16 weights as words, a share `odd` of which are any finite value below 2."""
    words = (random.normal(0, 0.02, (rows, cols)).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.where(random.random(words.shape) < odd, random.integers(2**16, size=words.shape) & 0xBFFF, words).astype(
        np.uint16
    )


def all_rows(matrix):
    return np.array(matrix_rows(matrix, mx.arange(matrix.encoding.rows)))


@every_backend_but_metal
@given(seed=seeds, blocks=st.sampled_from([1, 2, 16, 1024]))
def test_every_bf16_value_survives_the_lossless_format(kernels, seed, blocks):
    words = np.random.default_rng(seed).permutation(2**16).astype(np.uint16).reshape(-1, 64 * blocks)
    with using(kernels):
        assert np.array_equal(all_rows(lossless_matrix(words)).view(np.uint32), words.astype(np.uint32) << 16)


@every_backend_but_metal
@given(seed=seeds, count=counts, rows=st.integers(1, 300), blocks=st.integers(1, 9), odd=st.sampled_from([0, 0.01, 1]))
def test_a_lossless_matmul_has_the_bits_of_the_original(kernels, seed, count, rows, blocks, odd):
    random = np.random.default_rng(seed)
    words, x = weight_words(random, rows, 64 * blocks, odd), mx.array(random.standard_normal((count, 64 * blocks)))
    packed, plain, ids = lossless_matrix(words), matrix_of(mx.array(words).view(mx.bfloat16)), mx.array([rows - 1, 0])
    with using(kernels):
        assert mx.array_equal(linear(x, packed), linear(x, plain))
        assert mx.array_equal(matrix_rows(packed, ids), matrix_rows(plain, ids))


@given(seed=seeds, tiles=st.integers(1, 7))
def test_a_matrix_may_be_coded_in_tiles(seed, tiles):
    words = weight_words(np.random.default_rng(seed), 21, 128, 0.005)
    assert write_lossless(out := BytesIO(), np.array_split(words, tiles), words.size, most=1)
    matrix = matrix_from_parts(Encoding("lossless", 21, 128), np.frombuffer(out.getvalue(), np.uint8))
    assert np.array_equal(all_rows(matrix).view(np.uint32) >> 16, words)


@given(seed=seeds, format=st.sampled_from(["lossless", "bf16", "bytes"]), noise=st.booleans())
def test_every_bf16_value_survives_compression_in_place(seed, format, noise):
    random = np.random.default_rng(seed)
    words = np.concatenate([random.permutation(2**16).reshape(-1, 256), weight_words(random, 700, 256, noise)])
    words = (words[::-1] if seed % 2 else words).astype(np.uint16)
    write_lossless(out := BytesIO(), [words], words.size, most=1)
    data = np.frombuffer(out.getvalue() if format == "lossless" else words.tobytes(), np.uint8)
    frames, landing = compress(data, [*segments(Encoding(format, *words.shape), len(data)), Segment(0)])
    slot = np.frombuffer(bytearray(landing) + frames, np.uint8)
    expand(slot[landing:], slot[: len(data)])
    assert np.array_equal(slot[: len(data)], data)


@pytest.mark.parametrize("variant", some_variants("affine"), ids=str)
def test_the_affine_decoder_reads_what_mlx_quantizes(variant):
    (bits, group, scale), values = variant, mx.array(np.random.default_rng(0).normal(0, 0.1, (5, 256)))
    codes, *scaling = mx.quantize(values.astype(weights.PLAIN_TYPES[scale]), group, bits)
    theirs = mx.dequantize(codes, *(part.astype(mx.float32) for part in scaling), group, bits)
    parts = (np.array(part.view(mx.uint8)).ravel() for part in (codes, *scaling))
    np.testing.assert_allclose(FORMATS["affine"].decode(Encoding("affine", 5, 256, *variant), *parts), theirs, 0, 1e-6)


@given(
    seed=seeds,
    bits=st.sampled_from([2, 3, 4, 5, 6, 8]),
    group=st.sampled_from([32, 64]),
    size=st.sampled_from([0, 1e-20, 0.02, 1e20]),
    middle=st.sampled_from([0, 50, -3]),
)
def test_no_weight_moves_by_more_than_half_a_step(seed, bits, group, size, middle):
    values = (np.random.default_rng(seed).normal(middle, 1, (300, 256)) * size).astype(np.float32)
    steps = (quantize(values, bits, group)[1].astype(np.uint32) << 16).view(np.float32).repeat(group, axis=1)
    assert (np.abs(np.array(affine_matrix(values, bits, group).values()) - values) <= 0.505 * steps).all()
    groups = values.reshape(-1, group)
    reach = np.ptp(groups, axis=1) + np.abs(groups).max(axis=1) / 100
    assert (steps.reshape(-1, group)[:, 0] <= 1.01 * reach / (2**bits - 1) + 2e-30).all()


@pytest.mark.parametrize("odd", [np.nan, np.inf, -3e38])
def test_weights_that_are_not_finite_are_not_quantized(odd):
    source = matrix_of(mx.array([[0] * 63 + [odd]]))
    assert not FORMATS["affine"].write(BytesIO(), Encoding("affine", 1, 64, 4, 64), [source])
