"""The reader, with its native threads and without them, and the huge pages behind slots."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from firewing import ReadError
from firewing.base.host import footprint
from firewing.checkpoint.manifest import checksum
from firewing.ops.backend import extension
from firewing.storage import reader as reading
from firewing.storage.reader import CHUNK_BYTES, HUGE_FROM, PAGE, Extent, Reader, Slot, checksum_address

DATA = np.random.default_rng(0).bytes(3 * CHUNK_BYTES + 77)
on_linux = pytest.mark.skipif(not extension(), reason="the huge pages come with the CPU kernels")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("reads") / "data").write_bytes(DATA)
    return path


def read_all(file, spans, at_once, native=True):
    extents = [Extent(file, offset, min(size, len(DATA) - offset)) for offset, size in spans]
    with closing(Reader()) as reader:
        reader.native = reader.native if native else None
        slot = Slot(at_once * max((extent.padded_size for extent in extents), default=PAGE))
        batches = (extents[first : first + at_once] for first in range(0, len(extents), at_once))
        return [data.tobytes() for batch in batches for data in reader.read_all(batch, slot.bytes)]


sizes = st.integers(1, 9000) | st.integers(1, len(DATA))


@given(st.lists(st.tuples(st.integers(0, len(DATA) - 1), sizes), max_size=12), st.integers(1, 5), st.booleans())
def test_any_extents_arrive_whole_and_in_order(file, spans, at_once, native):
    assert read_all(file, spans, at_once, native) == [DATA[offset : offset + size] for offset, size in spans]


def test_readers_on_several_threads_get_their_own_bytes(file):
    lists = [[(int(offset), 5000) for offset in np.random.default_rng(n).integers(2**20, size=400)] for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda spans: read_all(file, spans, 100), lists))
    assert found == [[DATA[offset : offset + size] for offset, size in spans] for spans in lists]


def test_the_native_checksum_is_the_packs_own():
    native = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.c_size_t)(checksum_address())
    assert all(native(DATA, size) == checksum(DATA[:size]) for size in (1, 16, 200, 5000, len(DATA)))


def test_without_the_native_reader_it_says_so_and_reads(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "firewing_kernels.reader", None)
    monkeypatch.setattr(reading, "native_module", reading.native_module.__wrapped__)
    with pytest.warns(RuntimeWarning, match="reads in Python"):
        assert read_all(file, [(5, 9000)], 1) == [DATA[5:9005]]


def test_a_closed_reader_refuses(file):
    (reader := Reader()).close()
    with pytest.raises(ReadError, match="Bad file descriptor"):
        reader.read_all([Extent(file, 0, 8)], Slot(PAGE).bytes)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_does_not_hang(file):
    with closing(Reader()) as reader:
        reader.read_all(extents := [Extent(file, 0, 8)], memory := Slot(PAGE).bytes)
        if (child := os.fork()) == 0:
            try:
                reader.read_all(extents, memory)
            except RuntimeError as error:
                reader.native.close()
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@pytest.mark.slow
def test_the_native_core_under_a_sanitizer(sanitizer, tmp_path):
    sources = [ROOT / "tests/storage/stress.cpp", f"-I{ROOT}/kernels/reader"]
    flags = ["-std=c++20", "-g1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "stress"], check=True)
    fixed_addresses = ["setarch", "-R"] * bool(shutil.which("setarch"))  # or older sanitizers may fail to start
    result = subprocess.run([*fixed_addresses, tmp_path / "stress"], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


@on_linux
def test_large_slots_are_zeroed_apart_counted_and_given_back():
    gc.collect()
    before, slots = footprint(), [Slot(HUGE_FROM + 123 * PAGE * n) for n in range(20)]
    size = sum(slot.bytes.size for slot in slots)
    assert 0.9 * size < footprint() - before < 1.1 * size
    for number, slot in enumerate(slots):
        assert not slot.bytes.any() and slot.bytes.ctypes.data % PAGE == 0
        slot.bytes[:] = number
    assert all(slot.bytes.min() == slot.bytes.max() == n for n, slot in enumerate(slots))
    assert slots[1].buffer[slots[1].start].item() == 1
    del slots, slot
    assert footprint() - before < 0.1 * size
