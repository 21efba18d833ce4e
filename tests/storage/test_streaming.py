"""The cache may change speed and memory, and nothing else."""

import errno
import os
import random
import re
import time

import numpy as np
import pytest
from conftest import FIXTURES, SMALL_MODELS, firewing_json, run_firewing
from hypothesis import given
from hypothesis import strategies as st

import firewing
from firewing.api.model import runtime_of
from firewing.base.sizes import parse_size
from firewing.loading.blueprint import read_blueprint
from firewing.ops.backend import cpu_kernels
from firewing.storage.cache import ExpertCache
from firewing.storage.reader import QueuedRead, Reader

IDS = np.random.default_rng(0).integers(0, 320, 140).tolist()
on_the_cpu = pytest.mark.skipif(not cpu_kernels(), reason="bit-identity is promised for the CPU kernels")


def with_slots(folder, slots):
    """A model whose cache starts empty and holds this many experts."""
    model = firewing.load(folder)
    runtime_of(model).engine.cache.resize(0)
    runtime_of(model).engine.slot_limit = slots
    return model


def outputs(model):
    return model.logits(IDS), model.generate(IDS[:9], max_tokens=20, temperature=1, seed=1, ignore_eos=True).token_ids


@on_the_cpu
@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("uses_queue", [True, False])
def test_every_cache_size_gives_the_same_bits_with_reads_delayed_at_random(name, uses_queue, monkeypatch):
    monkeypatch.setattr(Reader, "uses_queue", uses_queue)
    monkeypatch.setattr(QueuedRead, "done", lambda read: delays.random() < 0.5 and read.native.done())
    delays, read = random.Random(0), Reader.read
    with firewing.load(FIXTURES / name) as model:
        logits, tokens = outputs(model)
    monkeypatch.setattr(Reader, "read", lambda *given: (time.sleep(delays.random() ** 4 / 500), read(*given)))
    for slots in (2, 3, 7, 13, 1000):
        with with_slots(FIXTURES / name, slots) as model:
            streamed = outputs(model)
            assert runtime_of(model).engine.cache.slot_count <= slots
        assert np.array_equal(streamed[0], logits) and streamed[1] == tokens


@given(slots=st.integers(2, 24), seed=st.integers(0, 2**32))
def test_the_cache_hands_out_each_expert_once_with_its_own_bytes(slots, seed):
    store, rng = read_blueprint(FIXTURES / "granite-small").expert_store(), np.random.default_rng(seed)
    cache, data = ExpertCache(store, Reader()), (FIXTURES / "granite-small/model.safetensors").read_bytes()
    cache.resize(slots)
    for visit in range(9):
        layer, seen = visit % 3, []
        indices, guess = (rng.random((rng.integers(1, 4), 8)).argsort()[:, :3] for _ in range(2))
        for wave in cache.visit(layer, indices, guess if layer < 2 else None):
            seen += wave
            for number, expert in wave.items():
                _, offset, size = store.record(layer, number).stored[2].parts[0]
                assert np.array(expert.down.buffer)[expert.down.offsets[0] :][:size].tobytes() == data[offset:][:size]
        assert sorted(seen) == np.unique(indices).tolist() and cache.slot_count <= slots
    cache.reader.close()


def test_prefill_reads_each_expert_once_even_through_two_slots():
    with with_slots(FIXTURES / "granite-small", 2) as model:
        cache = runtime_of(model).engine.cache
        cache.reads_ahead = False
        stats = model.generate(IDS * 3, max_tokens=1).stats
    assert 0 < stats.bytes_read <= 3 * 8 * cache.store.slot_bytes


def test_a_model_that_fits_is_read_whole_at_load():
    with firewing.load(FIXTURES / "granite-small") as model:
        stats = model.generate(IDS, max_tokens=8).stats
    assert (stats.bytes_read, stats.cache_hit_rate) == (0, 1)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs O_DIRECT")
def test_a_file_system_that_refuses_direct_reads(monkeypatch):
    with firewing.load(FIXTURES / "qwen-small") as model:
        expected = model.logits(IDS)
    real_open = os.open

    def refusing_open(path, flags, *more, **named):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *more, **named)

    monkeypatch.setattr(os, "open", refusing_open)
    with with_slots(FIXTURES / "qwen-small", 5) as model:
        assert np.array_equal(model.logits(IDS), expected) and len(runtime_of(model).engine.cache.reader.buffered) == 3


@on_the_cpu
@pytest.mark.parametrize("good_reads", [0, 5, 23, 90, 200])
def test_a_failed_read_is_named_and_leaves_no_half_filled_slot(good_reads, monkeypatch):
    monkeypatch.setattr(Reader, "uses_queue", False)
    with with_slots(FIXTURES / "granite-small", 12) as model:
        expected, counter, preadv = outputs(model), iter(range(10**9)), os.preadv

        def failing(descriptor, buffers, offset):
            if next(counter) < good_reads:
                return preadv(descriptor, buffers, offset)
            buffers[0][:] = b"\x7f" * len(buffers[0])
            raise OSError(errno.EIO, "Input/output error")

        with monkeypatch.context() as patch, pytest.raises(firewing.ReadError, match=r"safetensors at offset \d"):
            patch.setattr(os, "preadv", failing)
            model.generate(IDS[:5], max_tokens=200, temperature=1, seed=0, ignore_eos=True)
        again = outputs(model)
    assert np.array_equal(again[0], expected[0]) and again[1] == expected[1]


def test_a_file_cut_short_after_loading(copy_of):
    folder = copy_of("granite-small")
    with with_slots(folder, 2) as model:
        os.truncate(folder / "model.safetensors", 50_000)
        with pytest.raises(firewing.ReadError, match="model.safetensors at offset .* cut short"):
            model.logits(IDS)


def test_granite_keeps_the_least_budget_that_it_names(granite):
    job = ["generate", "Name a fruit.", "--model", granite, "--max-tokens", 4, "--temperature", 0]
    refusal = run_firewing(*job, "--memory", "100MB")
    least = re.search(r"at least (\S+)", refusal.stderr)[1]
    assert refusal.returncode == 1 and not refusal.stdout
    replies = {memory: firewing_json(*job, "--memory", memory) for memory in (least, "1GB")}
    for memory, reply in replies.items():
        assert 0.85 * parse_size(memory) < reply["stats"]["peak_memory_bytes"] <= parse_size(memory)
    assert replies[least]["token_ids"] == replies["1GB"]["token_ids"]


def test_granite_keeps_its_budget_through_a_long_prompt(granite, tmp_path):
    (tmp_path / "ids").write_text(str(list(range(1000, 1400))))
    reply = firewing_json(
        "generate", "--ids", tmp_path / "ids", "--model", granite, "--memory", "600MB", "--max-tokens", 2
    )
    assert reply["stats"]["peak_memory_bytes"] <= 600e6
    assert reply["stats"]["bytes_read"] < 1.5 * 2.42e9  # one pass over the experts, and one token


def test_guesses_wait_for_the_reads_that_are_needed():
    store, events = read_blueprint(FIXTURES / "granite-small").expert_store(), []
    cache = ExpertCache(store, Reader())
    cache.resize(20)
    start, hold = cache._start, cache._hold
    cache._start = lambda layer, *rest: events.append(f"start {layer}") or start(layer, *rest)
    cache._hold = lambda *given: events.append("arrived") or hold(*given)
    list(cache.visit(0, np.array([[0, 1, 2]]), upcoming=np.array([[3, 4, 5]])))
    cache.reader.close()
    assert events[:5] == ["start 0"] * 3 + ["arrived"] * 2 and events.count("start 1") == 3
