"""What is too large for a 32-bit index, or for a Mac's limit on open files."""

import resource
from contextlib import closing

import mlx.core as mx
import pytest
from metal_shim import emulated_metal

from firewing.base.errors import ReadError, RequestError
from firewing.ops import metal
from firewing.storage.reader import PAGE, Reader, Slot


def unmade(*shape):
    return mx.broadcast_to(mx.zeros(()), shape)


def test_no_buffer_of_weights_reaches_2_gib():
    with pytest.raises(ReadError, match="2.15GB, over the limit of 2GiB"):
        Slot(2**31 - 2 * PAGE)


def test_a_kernel_is_refused_an_input_or_an_output_that_it_cannot_index():
    def attend(heads):
        keys = unmade(heads, 2**20, 256)
        return metal.attention(False, unmade(1, heads, 256), keys, keys, mx.array([[0, 9]]), 1.0)

    with emulated_metal(lambda *_, **__: "launched"):
        assert attend(15) == "launched"
        with pytest.raises(RequestError, match="attention cannot index an array of 4,294,967,296 values"):
            attend(16)
        with pytest.raises(RequestError, match="scores cannot index"):
            metal.select_keys(unmade(2**14, 2, 8), unmade(2**18, 8), 2**20, 4, 16)


def test_two_readers_of_the_targets_131_shards_fit_a_macs_limit_on_open_files(tmp_path):
    for number in range(131):
        (tmp_path / str(number)).write_bytes(bytes(PAGE))
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, usual[1]))
    try:
        with closing(Reader(1)) as model, closing(Reader(1)) as oracle:
            assert len({it.descriptor(file) for it in (model, oracle) for file in tmp_path.iterdir()}) == 262
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_a_limit_on_open_files_that_is_enough_is_left_alone(monkeypatch):
    """Linux refuses any call whose hard limit is over `fs.nr_open`, even if that is the process's own."""
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 2**40))
    Reader(1).close()
