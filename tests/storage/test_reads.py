"""The system's read queue and the huge pages behind slots."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firewing import ReadError
from firewing.base.host import footprint
from firewing.ops.backend import extension
from firewing.storage.reader import HUGE_FROM, PAGE, Extent, QueuedRead, Reader, Slot, read_each

DATA = np.random.default_rng(0).bytes(2**20 + 77)
on_linux = pytest.mark.skipif(not extension(), reason="the queue and the huge pages come with the CPU kernels")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("reads") / "data").write_bytes(DATA)
    return path


@pytest.fixture
def reader(file):
    with closing(Reader()) as reader:
        reader.read(Extent(file, 0, 1), Slot(PAGE).bytes)
        if reader.buffered:
            pytest.skip("this file system has no direct reads")
        yield reader


def read_all(file, spans, lanes):
    extents = [Extent(file, offset, min(size, len(DATA) - offset)) for offset, size in spans]
    with closing(Reader()) as reader:
        return [data.tobytes() for data in read_each(reader, extents, [Slot(4 * PAGE) for _ in range(lanes)])]


@given(st.lists(st.tuples(st.integers(0, len(DATA) - 1), st.integers(1, 9000)), max_size=40), st.integers(1, 9))
def test_any_extents_arrive_whole_and_in_order(file, spans, lanes):
    assert read_all(file, spans, lanes) == [DATA[offset : offset + size] for offset, size in spans]


def test_threads_that_share_the_queue_and_overfill_it_get_their_own_bytes(file):
    lists = [[(int(offset), 5000) for offset in np.random.default_rng(n).integers(2**20, size=400)] for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda spans: read_all(file, spans, 100), lists))
    assert found == [[DATA[offset : offset + size] for offset, size in spans] for spans in lists]


@on_linux
def test_a_queued_read_that_fails_is_made_again(file, reader):
    slot, calls = Slot(2 * PAGE), []
    read = reader.start(Extent(file, PAGE, 100), slot.bytes, lambda: calls.append(slot.bytes[:100].tobytes()))
    assert isinstance(read, QueuedRead)
    read.exception()
    slot.bytes[:], read.count = 0, -5
    read.result(), read.result()
    assert calls == [DATA[PAGE : PAGE + 100]]


@on_linux
def test_drain_waits_for_queued_reads_and_counts_them(file, reader):
    slots, before = [Slot(2**20) for _ in range(20)], reader.bytes_read
    for slot in slots:
        reader.start(Extent(file, 0, 2**20), slot.bytes)
    reader.drain()
    assert all(slot.bytes.tobytes() == DATA[: 2**20] for slot in slots) and reader.bytes_read - before == 20 * 2**20


def test_an_error_leaves_no_read_in_flight(file, reader):
    extents = [Extent(file, 2**30, 8), *[Extent(file, 0, 8)] * 5]
    with pytest.raises(ReadError, match="cut short"):
        list(read_each(reader, extents, [Slot(2 * PAGE) for _ in range(6)]))
    assert not any(isinstance(read, QueuedRead) for read in reader._pending)


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_the_queue_and_does_not_hang(file, reader):
    slot, descriptor = Slot(2**20), os.open(file, os.O_RDONLY | os.O_DIRECT)
    running = extension().start_read(descriptor, 0, slot.bytes)
    if (child := os.fork()) == 0:
        os._exit(int(running.wait() > 0 or extension().start_read(descriptor, 0, slot.bytes) is not None))
    assert (os.waitpid(child, 0)[1], running.wait()) == (0, 2**20)
    os.close(descriptor)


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
