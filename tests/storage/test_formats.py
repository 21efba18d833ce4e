"""The lossless, affine and FP8 forms in every kernel, and their encoders."""

from io import BytesIO

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firewing.ops import matrix as matrices
from firewing.ops.backend import forms, using
from firewing.ops.matrix import Encoding, linear, matrix_from_parts, matrix_of, matrix_rows
from firewing.storage.forms.affine import affine_matrix, quantize, write_affine
from firewing.storage.forms.lossless import lossless_matrix, write_lossless
from firewing.storage.planes import Stretch, compress, expand, stretches

every_form = pytest.mark.parametrize("form", forms())
seeds, counts, heights = st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 40)
SCALE_TYPES = {"bf16": mx.bfloat16, "f16": mx.float16, "f32": mx.float32}


def weight_words(random, rows, cols, odd=0.0):
    """BF16 weights as words, a share `odd` of which are any finite value below 2."""
    words = (random.normal(0, 0.02, (rows, cols)).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.where(random.random(words.shape) < odd, random.integers(2**16, size=words.shape) & 0xBFFF, words).astype(
        np.uint16
    )


def all_rows(matrix):
    return np.array(matrix_rows(matrix, mx.arange(matrix.encoding.rows)))


def assert_acts_as(matrix, values, random, count, form):
    """The rows are `values`, and so is the product, which does not depend on the batch."""
    x = random.standard_normal((count, values.shape[1])).astype(np.float32)
    rounds = form == "mlx" and matrix.encoding.format == "affine" and matrix.encoding.scale_format != "f32"
    with using(form):
        np.testing.assert_allclose(all_rows(matrix), values, rtol=1e-6, atol=1e-6)
        product = np.array(linear(mx.array(x), matrix))
        size = np.abs(x) @ np.abs(values).T + 1e-9
        assert (np.abs(product - x.astype(np.float64) @ values.T) / size).max() < (0.1 if rounds else 1e-5)
        if form != "mlx":
            assert np.array_equal(linear(mx.array(x[-1:]), matrix), product[-1:])


@every_form
@given(seed=seeds, blocks=st.sampled_from([1, 2, 16, 1024]))
def test_every_bf16_value_survives_the_lossless_form(form, seed, blocks):
    words = np.random.default_rng(seed).permutation(2**16).astype(np.uint16).reshape(-1, 64 * blocks)
    with using(form):
        assert np.array_equal(all_rows(lossless_matrix(words)).view(np.uint32), words.astype(np.uint32) << 16)


@every_form
@given(seed=seeds, count=counts, rows=st.integers(1, 300), blocks=st.integers(1, 9), odd=st.sampled_from([0, 0.01, 1]))
def test_a_lossless_product_has_the_bits_of_the_original(form, seed, count, rows, blocks, odd):
    random = np.random.default_rng(seed)
    words, x = weight_words(random, rows, 64 * blocks, odd), mx.array(random.standard_normal((count, 64 * blocks)))
    packed, plain, ids = lossless_matrix(words), matrix_of(mx.array(words).view(mx.bfloat16)), mx.array([rows - 1, 0])
    with using(form):
        assert mx.array_equal(linear(x, packed), linear(x, plain))
        assert mx.array_equal(matrix_rows(packed, ids), matrix_rows(plain, ids))


def test_the_mlx_form_expands_a_matrix_in_bands(monkeypatch):
    words, x = weight_words(np.random.default_rng(0), 50, 128, 0.05), mx.random.normal((3, 128))
    monkeypatch.setattr(matrices, "BAND_WEIGHTS", 7 * 128)
    with using("mlx"):
        plain = matrix_of(mx.array(words).view(mx.bfloat16))
        assert mx.array_equal(linear(x, lossless_matrix(words)), linear(x, plain))


@given(seed=seeds, bands=st.integers(1, 7))
def test_a_matrix_may_be_coded_in_bands(seed, bands):
    words = weight_words(np.random.default_rng(seed), 21, 128, 0.005)
    assert write_lossless(out := BytesIO(), np.array_split(words, bands), words.size, most=1)
    matrix = matrix_from_parts(Encoding("lossless", 21, 128), np.frombuffer(out.getvalue(), np.uint8))
    assert np.array_equal(all_rows(matrix).view(np.uint32) >> 16, words)


@given(seed=seeds, format=st.sampled_from(["lossless", "bf16", "bytes"]), noise=st.booleans())
def test_every_bf16_value_survives_compression_in_place(seed, format, noise):
    random = np.random.default_rng(seed)
    words = np.concatenate([random.permutation(2**16).reshape(-1, 256), weight_words(random, 700, 256, noise)])
    words = (words[::-1] if seed % 2 else words).astype(np.uint16)
    write_lossless(out := BytesIO(), [words], words.size, most=1)
    data = np.frombuffer(out.getvalue() if format == "lossless" else words.tobytes(), np.uint8)
    frames, landing = compress(data, [*stretches(Encoding(format, *words.shape), len(data)), Stretch(0)])
    slot = np.frombuffer(bytearray(landing) + frames, np.uint8)
    expand(slot[landing:], slot[: len(data)])
    assert np.array_equal(slot[: len(data)], data)


def affine_values(codes, scales, biases, bits, group):
    """The definition: a little-endian stream of bits, times a scale, plus a bias."""
    stream = np.unpackbits(np.array(codes).view(np.uint8), axis=1, bitorder="little").reshape(len(codes), -1, bits)
    scales, biases = (np.array(it.astype(mx.float32), np.float64).repeat(group, axis=1) for it in (scales, biases))
    return (stream @ 2 ** np.arange(bits)) * scales + biases


@every_form
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@given(
    seed=seeds,
    count=counts,
    rows=heights,
    groups=st.integers(1, 5),
    group=st.sampled_from([32, 64, 128]),
    scale=st.sampled_from(list(SCALE_TYPES)),
)
def test_what_mlx_quantizes_is_read_rightly(form, bits, seed, count, rows, groups, group, scale):
    random = np.random.default_rng(seed)
    parts = mx.quantize(mx.array(random.normal(0, 0.1, (rows, groups * group))).astype(SCALE_TYPES[scale]), group, bits)
    matrix = matrix_from_parts(Encoding("affine", rows, groups * group, bits, group, scale), *parts)
    assert_acts_as(matrix, affine_values(*parts, bits, group), random, count, form)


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
    assert not write_affine(BytesIO(), [np.float32([[0] * 63 + [odd]])], 4, 64)


def e4m3(byte):
    exponent, fraction = byte >> 3 & 15, (byte & 7) / 8
    return np.where(byte > 127, -1, 1) * np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)


@every_form
@given(
    seed=seeds,
    count=counts,
    rows=st.integers(1, 300),
    cols=st.one_of(st.integers(1, 300), st.just(256)),
    group=st.sampled_from([32, 128]),
    scale=st.sampled_from(["bf16", "f32"]),
)
def test_block_fp8(form, seed, count, rows, cols, group, scale):
    random = np.random.default_rng(seed)
    data = random.integers(127, size=(rows, cols)) + 128 * random.integers(2, size=(rows, cols))
    scales = mx.array(random.uniform(1e-4, 1e-3, (-(-rows // group), -(-cols // group)))).astype(SCALE_TYPES[scale])
    spread = np.array(scales.astype(mx.float32)).repeat(group, axis=0).repeat(group, axis=1)[:rows, :cols]
    matrix = matrix_from_parts(Encoding("fp8", rows, cols, 0, group, scale), data.astype(np.uint8), scales)
    assert_acts_as(matrix, e4m3(data) * spread, random, count, form)
