"""The CPU kernels as a program of their own, which can run under an emulator or a sanitizer."""

import subprocess

import mlx.core as mx
import numpy as np

from firewing.base.files import project_root
from firewing.ops.blocks import packed_code_book
from firewing.ops.rowwise import KV_TYPES, kv_row_bytes
from firewing.ops.weights import FORMAT_TABLE, Matrix


class Standalone:
    """One instruction set, behind the signatures of the operations."""

    def __init__(self, folder, compiler, launcher):
        self.folder, self.launcher, root = folder, launcher, project_root()
        flags = ["-std=c++20", "-pthread", "-ffp-contract=off", "-DFIREWING_SET=it", f"-I{root}/kernels/cpu"]
        subprocess.run([*compiler, *flags, root / "tests/ops/one_kernel.cpp", "-o", folder / "run"], check=True)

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
        subprocess.run([*self.launcher, self.folder / "run", name, *map(str, words)], check=True)
        return [np.fromfile(self.folder / f"{id(it)}.bin", it.dtype).reshape(it.shape) for it in outputs]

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
