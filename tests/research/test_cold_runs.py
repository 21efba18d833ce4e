"""The page cache: dropping a file from it, and what a run is called if that fails."""

import ctypes
import mmap
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import FIXTURES

from firewing.base import host
from firewing.base.host import drop_cached_pages
from firewing.research.timing import runs


@pytest.mark.skipif(host.ON_MAC, reason="only Linux keeps the pages that are mapped")
def test_pages_that_were_written_or_read_go_and_those_that_stay_are_reported(tmp_path):
    (file := tmp_path / "weights").write_bytes(bytes(10**6))
    if not drop_cached_pages(file):
        pytest.skip("the temporary folder is in memory")
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[-1] == 0 and not drop_cached_pages(file)
    assert drop_cached_pages(file)
    file.write_bytes(b"")
    assert drop_cached_pages(file)


@pytest.mark.parametrize("stuck", [False, True])
def test_a_mac_invalidates_a_mapping_of_the_whole_file(tmp_path, monkeypatch, stuck):
    """XNU's `msync` wants an address on a page, and its `mincore` sets other bits beside the lowest."""
    (file := tmp_path / "weights").write_bytes(data := os.urandom(3 * mmap.PAGESIZE + 1))
    resident = np.ones(4, np.uint8)

    def msync(address, size, flags):
        assert address.data % mmap.PAGESIZE == 0 and ctypes.string_at(address, size.value) == data and flags == 2
        resident[: 4 - stuck] = 0x80

    libc = SimpleNamespace(msync=msync, mincore=lambda _, __, pages: ctypes.memmove(pages, resident.ctypes, 4))
    monkeypatch.setattr(host, "ON_MAC", True)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    assert drop_cached_pages(file) != stuck


@pytest.mark.parametrize(("gone", "start"), [(True, "cold"), (False, "cached")])
def test_on_a_mac_a_run_is_cold_only_if_its_pages_are_gone(tmp_path, monkeypatch, gone, start):
    folder, dropped = shutil.copytree(FIXTURES / "granite-small", tmp_path / "model"), []
    monkeypatch.setattr(runs, "ON_MAC", True)
    monkeypatch.setattr(runs, "drop_cached_pages", lambda file: dropped.append(file) or gone)
    job = runs.Job(folder, prompt=4, options={"max_tokens": 2}, runs=2)
    samples = [it | {"peak_memory_bytes": 1} for it in runs._samples(job, dict)]
    assert dropped == [folder / "model.safetensors"] and list(runs.summaries(samples)) == [start, "warm", "all"]
