"""Random matrices of every format, and the definition of the integer matmul that each instruction set must meet."""

from dataclasses import replace
from io import BytesIO

import mlx.core as mx
import numpy as np

from firewing.ops.backend import backends, using
from firewing.ops.weights import (
    FORMAT_TABLE,
    SLACK_BYTES,
    Encoding,
    Matrix,
    matrix_from_parts,
    random_parts,
)
from firewing.storage.formats.format import float_bytes, part_bytes
from firewing.storage.formats.lossless import write_lossless
from firewing.storage.formats.table import FORMATS

INTEGER_FORMATS = [name for name, info in FORMAT_TABLE.items() if info.integers]


def some_variants(name):
    """A few variants, among which each width, group and type of scale occurs."""
    choices = [list(dict.fromkeys(values)) for values in zip(*FORMATS[name].variants, strict=True)]
    return [tuple(it[i % len(it)] for it in choices) for i in range(max(map(len, choices), default=1))]


def whole(name, variant, size):
    """The least length of a row that the format allows, from `size` up."""
    return size + -size % FORMATS[name].multiple(Encoding(name, 0, 0, *variant))


def any_parts(e, random):
    """`random_parts`, but a lossless matrix comes from the encoder, with no exceptions, a few or many."""
    if e.format != "lossless":
        return random_parts(e, random)
    shape, odd = (e.rows, e.cols), random.choice([0, 0.02, 1])
    sizes = np.where(random.random(shape) < odd, 2.0 ** -random.integers(60, size=shape), 1)
    words = float_bytes(random.normal(0, 0.1, shape) * sizes, "bf16").view(np.uint16)
    write_lossless(out := BytesIO(), [words], words.size, most=1)
    return [np.frombuffer(out.getvalue(), np.uint8)]


def random_matrices(name, variant, random, *shapes):
    """Matrices in one buffer, aligned to four bytes as in a slot, and their values by the NumPy decoder."""
    format, data, placed, values = FORMATS[name], bytearray(4), [], []
    for e in (Encoding(name, *shape, *variant) for shape in shapes):
        parts, offsets = [part.ravel().view(np.uint8) for part in any_parts(e, random)], []
        assert format.written_sizes(e, sum(map(len, parts))) == tuple(map(len, parts))
        for part in parts:
            offsets.append(len(data))
            data += part.tobytes() + bytes(-len(part) % 4)
        placed.append((e, tuple(offsets)))
        values.append(format.decode(e, *parts).astype(np.float64))
    buffer = mx.array(np.frombuffer(data + bytes(SLACK_BYTES), np.uint8))
    return [Matrix(buffer, *place) for place in placed], values


def lossless_matrix(words):
    """BF16 words [rows, cols] in the lossless format, however badly it suits them."""
    write_lossless(out := BytesIO(), [words], words.size, most=1)
    return matrix_from_parts(Encoding("lossless", *words.shape), np.frombuffer(out.getvalue(), np.uint8))


def assert_close(found, expected, size):
    """`size` is the sum of the terms' sizes."""
    assert (np.abs(np.array(found) - expected) <= size * 3e-6).all()


def backend_errors(compute, expected):
    """The largest difference between `compute()` and a NumPy result, for each backend. For the notebooks of `ops`."""
    errors = {}
    for backend in backends():
        with using(backend):
            errors[backend] = mx.abs(compute() - mx.array(expected.astype("float32"))).max().item()
    return errors


def row_scales(matrix):
    """Those of a trellis matrix, which start its rows."""
    if (e := matrix.encoding).format != "trellis":
        return None
    rows = part_bytes(matrix, 0, *FORMATS["trellis"].part_sizes(e)).reshape(e.rows, -1)
    return (rows[:, :2].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def rounded(x, bits):
    """float32 [..., cols] as the kernels see it at 8 or 16 bits, in float64. nbs/ops/matmul.ipynb explains it."""
    left = x.reshape(-1, 32)
    total = np.zeros(left.shape)
    for _ in range(bits // 8):
        scales = np.maximum(np.abs(left).max(axis=1, keepdims=True) / np.float32(127), np.finfo(np.float32).tiny)
        codes = np.rint(left * (1 / scales))
        total, left = total + codes * scales.astype(np.float64), left - codes * scales
    return total.reshape(x.shape)


def rotated(x, lanes):
    """The last bit of a value can decide its code, so this takes the kernels' steps in their order."""
    for half in np.roll([1, 2, 4, 8, 16, 32], 1 - lanes.bit_length()):
        a, b = x.reshape(-1, 2, half).swapaxes(0, 1)
        x = np.stack([a + b, a - b], axis=1).reshape(x.shape)
    return x / 8


def integer_matmul(x, weights, bits, scales, lanes):
    """x [inputs, cols] times float64 weights [rows, cols]. A trellis matrix has `scales` [rows, 1]."""
    if scales is not None:
        sums = np.rint(rotated(weights, lanes) / scales)
        x, weights = rotated(x, lanes), (sums + 2) // 4 * 4 * scales
    return rounded(x, bits) @ weights.T


def check_integer_matmuls(linear, lanes, name, variant, bits, random, count, rows, cols):
    """The inputs' sizes span many powers of ten, with outliers and a group of zeros."""
    (matrix,), (values,) = random_matrices(name, variant, random, (rows, cols := whole(name, variant, cols)))
    x = random.standard_normal((count, cols)) * 10.0 ** random.integers(-12, 12, (count, 1))
    x = (x * np.where(random.random(x.shape) < 0.005, 1e3, 1)).astype(np.float32)
    x[0, :32] = 0
    matrix = replace(matrix, activation_bits=bits)
    found = np.array(linear(mx.array(x), matrix))
    largest = np.abs(values).reshape(rows, -1, 32).max(axis=2).repeat(32, axis=1)  # a bias may cancel its codes
    size = np.abs(x) @ (largest.T + np.abs(values).mean())
    assert_close(found, integer_matmul(x, values, bits, row_scales(matrix), lanes), size / 3)
    for some in (slice(-1, None), slice(0, 2)):
        assert np.array_equal(linear(mx.array(x[some]), matrix), found[some])
