"""Whatever bytes a matrix holds, the CPU kernels read nothing outside its slot."""

import mlx.core as mx
import numpy as np
import pytest
from matrices import whole
from standalone import Standalone
from tiny_ggufs import fixture_file

import firewing
from firewing.checkpoint.gguf import read_gguf
from firewing.ops.backend import backends
from firewing.ops.weights import FORMAT_TABLE, SLACK_BYTES, Encoding, Matrix, random_parts
from firewing.storage.formats.table import FORMATS

# The widest loads, and the set that reads a code book from memory.
SETS = {"portable": "", "avx512": "-DFIREWING_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"}


def damaged_matrix(name, random):
    """Noise or all ones, scales included, in a slot that ends with the slack."""
    variant = FORMATS[name].variants[random.integers(len(FORMATS[name].variants))]
    e = Encoding(name, int(random.integers(1, 50)), whole(name, variant, int(random.integers(1, 800))), *variant)
    sizes = [part.size for part in random_parts(e, random)]
    data = random.integers(random.choice([0, 0, 255]), 256, sum(sizes) + SLACK_BYTES, np.uint8)
    if name == "lossless":  # a count of exceptions that does not fit is refused before any kernel runs
        data[16:20] = np.uint32([(sizes[0] - FORMATS[name].part_sizes(e)[0]) // 5]).view(np.uint8)
    offsets = tuple(np.cumsum([0, *sizes[:-1]]).tolist())
    return Matrix(mx.array(data), e, offsets, activation_bits=int(random.choice([8, 16, 32])))


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.slow
def test_damaged_blocks_under_address_sanitizer(kernels, tmp_path):
    if kernels not in backends():
        pytest.skip(f"needs the {kernels} kernels")
    compiler = ["c++", "-fsanitize=address", "-Dalways_inline=", "-w", *SETS[kernels].split()]  # inlining takes minutes
    sanitized, random = Standalone(tmp_path, compiler, ["setarch", "-R"]), np.random.default_rng(0)
    for name in FORMAT_TABLE:
        for count in (1, 2, 7):
            e = (matrix := damaged_matrix(name, random)).encoding
            assert (sanitized.linear(np.ones((count, e.cols), np.float32), matrix) != -9).all()
        assert (sanitized.matrix_rows(matrix, np.arange(e.rows, dtype=np.int32)) != -9).any()


@pytest.mark.parametrize("seed", range(4))
def test_a_model_with_damaged_blocks_answers_or_says_why_not(seed, tmp_path):
    random, source = np.random.default_rng(seed), fixture_file("granite-few-bits")
    data = np.fromfile(source, np.uint8)
    for it in (it for it in read_gguf(source).tensors if it.dtype != "F32"):
        data[it.offset + random.integers(it.nbytes, size=8**seed)] = random.integers(256, size=8**seed)
    data.tofile(file := tmp_path / "damaged.gguf")
    with firewing.load(file) as model:
        try:
            assert len(model.generate([1, 2, 3], max_tokens=4, ignore_eos=True).token_ids) == 4
        except firewing.FirewingError as error:
            assert "not finite" in str(error)
