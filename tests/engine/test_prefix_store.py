"""Prefixes on the disk give the bits of prefixes in memory, or are not used."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES, ROOT
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny_drafters import drafter_fixture, with_mtp_head

import firewing
from firewing.api.model import engine_of
from firewing.base.errors import Cancelled
from firewing.checkpoint.catalog import read_catalog
from firewing.engine.memory_plan import MemoryPlan
from firewing.engine.prefix_cache import MAX_ENTRIES, snapshot_of
from firewing.engine.prefix_files import PrefixFolder, StateFiles, numbered, prefix_folder
from firewing.engine.prefix_store import PrefixStore, code_key, weights_key
from firewing.models.state import ConvState, KVCache, State
from firewing.ops.backend import backends, cpu_kernels, using
from firewing.packing.packer import pack

GREEDY = dict(temperature=0, max_tokens=4, ignore_eos=True, draft="none")
IDS = np.random.default_rng(0).integers(150, size=900).tolist()
GRANITE, QWEN = FIXTURES / "granite-small", FIXTURES / "qwen-small"
FAMILIES = [file.parent for file in sorted(FIXTURES.glob("*-small/golden.npz")) if "greedy" in np.load(file)]
both_kinds = pytest.mark.parametrize("source", [GRANITE, QWEN], ids=["rows", "recurrent"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FIREWING_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FIREWING_KEEP_PREFIXES")
    monkeypatch.setattr("firewing.engine.prefix_files.BLOCK_TOKENS", 64)
    return tmp_path / "cache/prefixes"


def answer(model, prompt, **options):
    """A reply, and every number that the model and the drafter gave on the way."""
    windows = []
    reply = model.generate(prompt, observer=windows.append, **GREEDY | options)
    return reply, np.concatenate(
        [np.ravel(it) for w in windows for it in (w.logits, w.tokens, *w.proposal.probabilities)]
    )


def reloaded(source, prompt, **options):
    with firewing.load(source, keep_prefixes=True) as model:
        return answer(model, prompt, **options)


LOADED = {}


@pytest.fixture(scope="module", autouse=True)
def closing_models():
    yield
    while LOADED:
        LOADED.popitem()[1].close()


def restarted(source, prompt, cap=10**8, **options):
    """Quicker than `reloaded`: the weights stay, and all that is kept in memory goes."""
    if source not in LOADED:
        LOADED[source] = firewing.load(source)
    prefixes = engine_of(LOADED[source]).prefixes
    prefixes.store = PrefixStore(PrefixFolder(prefix_folder(), cap), source.name.lower) if cap else None
    try:
        return answer(LOADED[source], prompt, **options)
    finally:
        prefixes.close()


def uncached(source, prompt):
    return restarted(source, prompt, cap=False)[1]


def assert_same(ours, expected):
    assert np.abs(ours - expected).max() <= (0 if cpu_kernels() else 1e-4)


def assert_restarts_change_nothing(source, lengths, **options):
    with firewing.load(source) as staying:
        prompt = []
        for number, length in enumerate(lengths):
            prompt = prompt + IDS[number : number + length]
            (reply, numbers), (expected, same) = (
                restarted(source, prompt, **options),
                answer(staying, prompt, **options),
            )
            assert_same(numbers, same)
            assert reply.stats.cached_prompt_tokens == expected.stats.cached_prompt_tokens >= sum(lengths[:number]) - 1
            assert reply.stats.prefix_from == ("disk" if number else None)
            prompt += reply.token_ids if number % 2 else [7]  # a client may keep the answer, or not


@pytest.mark.parametrize("source", FAMILIES, ids=lambda source: source.name)
def test_every_family_goes_on_from_the_disk(source):
    assert_restarts_change_nothing(source, [250, 13, 6])


@pytest.mark.parametrize("name", ["mtp", *sorted(it.name for it in drafter_fixture("").glob("dflash*"))])
def test_a_drafter_goes_on_from_the_disk(name, tmp_path):
    source, draft = (with_mtp_head(tmp_path / "m"), name) if name == "mtp" else (QWEN, drafter_fixture(name))
    assert_restarts_change_nothing(source, [7, 300, 9, 5], draft=draft, draft_tokens=3, temperature=1, seed=1)


def test_a_drafter_never_takes_up_anothers_state(tmp_path):
    source, more = with_mtp_head(tmp_path / "m"), IDS[:120]
    restarted(source, IDS[:100], draft="mtp")
    assert restarted(source, more, draft="mtp", mtp_norm="whole")[0].stats.cached_prompt_tokens == 0
    assert restarted(source, more, draft=drafter_fixture("dflash2"))[0].stats.cached_prompt_tokens == 0
    twin = shutil.copytree(drafter_fixture("dflash2"), tmp_path / "twin")
    assert restarted(source, more, draft=twin)[0].stats.cached_prompt_tokens == 0
    assert restarted(source, more, draft="lookup")[0].stats.cached_prompt_tokens == 119


@pytest.mark.parametrize("first, then", [(256, 1024), (1024, 256)])
def test_a_spilled_context_goes_on_under_any_budget(first, then, monkeypatch):
    expected = uncached(QWEN, IDS[:560])
    for resident, length in ((first, 550), (then, 560)):
        monkeypatch.setattr(MemoryPlan, "resident_tokens", resident)
        reply, numbers = reloaded(QWEN, IDS[:length])
    assert reply.stats.cached_prompt_tokens >= 549
    assert_same(numbers, expected)


def talk(text, system="Answer in few words. " * 16):
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_a_new_conversation_starts_after_the_system_prompt(where):
    with firewing.load(QWEN, keep_prefixes=where == "disk" and "9MB") as model:
        answer(model, talk("One thing."))
        if where == "disk":
            engine_of(model).prefixes.trim(0)
        reply, numbers = answer(model, talk("Another thing."))
    assert reply.stats.prefix_from == where and len(reply.prompt_ids) - reply.stats.cached_prompt_tokens < 40
    assert_same(numbers, uncached(QWEN, talk("Another thing.")))


def test_a_system_prompt_that_ends_with_the_time_is_learnt():
    system = "Answer in few words. " * 16 + "It is {} o'clock. " + "Be kind. " * 5
    stats = [restarted(QWEN, talk("Hello", system.format(hour)))[0].stats for hour in range(3)]
    assert [it.cached_prompt_tokens > 300 for it in stats] == [False, False, True]
    assert "differs from the nearest" in stats[1].prefix_miss and "last snapshot is after" in stats[1].prefix_miss


def test_a_miss_says_why():
    with firewing.load(QWEN) as model:

        def why(prompt, **options):
            return answer(model, prompt, **options)[0].stats.prefix_miss

        assert "no cached prompt" in why(IDS[:60]) and why(IDS[:70]) is None
        assert "another drafter" in why(IDS[:80], draft=drafter_fixture("dflash2"))
        assert why([*IDS[:20], 199, 199]) == "it differs from the nearest earlier prompt after 20 tokens"
        engine_of(model).prefixes.trim(0)
        assert "lack of memory" in why(IDS[:90])


def test_a_picture_is_part_of_the_key():
    source, wide = FIXTURES / "qwen-vision", Image.open(FIXTURES / "qwen-vision/wide.png")
    later = [{"role": "assistant", "content": "A thing."}, {"role": "user", "content": "And now?"}]

    def about(picture):
        return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]}]

    first = restarted(source, about(wide))[0]
    for picture, reused in ((wide, True), (wide.transpose(Image.Transpose.FLIP_LEFT_RIGHT), False)):
        reply, numbers = restarted(source, about(picture) + later)
        assert (reply.stats.cached_prompt_tokens > len(first.prompt_ids) - 20) == reused
        assert_same(numbers, uncached(source, about(picture) + later))


def test_weights_format_kernels_and_code_are_part_of_the_key(copy_of, tmp_path, monkeypatch):
    def reused(source):
        return reloaded(source, IDS[:20])[0].stats.cached_prompt_tokens

    assert [reused(source := copy_of("granite-small")), reused(source)] == [0, 19]
    assert reused(pack(source, tmp_path / "pack", "q8").output) == 0
    if len(backends()) > 1:
        with using(backends()[1]):
            assert reused(source) == 0
    status = (file := next(source.glob("*.safetensors"))).stat()
    with open(file, "r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\x01")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [reused(source), reused(source)] == [0, 19]
    monkeypatch.setattr("firewing.engine.prefix_store.version", lambda name: "another")
    monkeypatch.setattr("firewing.engine.prefix_store.code_key", code_key.__wrapped__)
    assert reused(source) == 0


@pytest.mark.parametrize("kind", ["folder", "gguf", "pack", "drafter"])
def test_files_with_fixed_times_are_told_apart_by_path_and_by_any_tensor(kind, tmp_path):
    source = {"gguf": min(FIXTURES.glob("gguf/*.gguf")), "drafter": drafter_fixture("dflash2")}.get(kind, GRANITE)
    if kind == "pack":
        pack(GRANITE, source := tmp_path / "pack", "q8")
    copy = shutil.copy if kind == "gguf" else shutil.copytree
    one, other = (copy(source, tmp_path / f"{name}{source.suffix}") for name in "ab")

    def in_an_image(path):
        catalog = read_catalog(path)
        return replace(catalog, statuses=dict.fromkeys(catalog.statuses, os.stat_result([0] * 10)))

    keys = [weights_key(catalog := in_an_image(one)), weights_key(in_an_image(other))]
    assert weights_key(in_an_image(one)) == keys[0]
    for tensor in catalog.tensors.values():
        with open(tensor.file, "r+b") as file:
            data = os.pread(file.fileno(), tensor.nbytes, tensor.offset)
            os.pwrite(file.fileno(), flipped(data), tensor.offset)
        keys.append(weights_key(catalog))
    assert len(set(keys)) == len(keys)


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@both_kinds
@pytest.mark.parametrize("spoil", [flipped, lambda data: data[:-1], None])
def test_a_spoilt_file_is_a_miss_and_is_written_again(source, spoil, folder):
    restarted(source, IDS[:100])
    expected, whole = uncached(source, IDS[:110]), shutil.copytree(folder, folder.with_name("whole"))
    for pattern in ("0-*.rows", "64-*.rows", "99-*.mark")[: 2 + (source == QWEN)]:
        shutil.rmtree(folder)
        (file,) = shutil.copytree(whole, folder).glob(pattern)
        file.write_bytes(spoil(file.read_bytes())) if spoil else file.unlink()
        reply, numbers = restarted(source, IDS[:110])
        assert reply.stats.cached_prompt_tokens <= 64 and (not spoil or "damaged" in reply.stats.prefix_miss)
        assert_same(numbers, expected)
    assert restarted(source, IDS[:110])[0].stats.cached_prompt_tokens == 109


KILLED = """
import os, sys, firewing
model, ids = firewing.load(sys.argv[1], keep_prefixes="9MB"), eval(sys.argv[2])
model.generate(ids[:100], max_tokens=1)
os.replace = lambda *_: os.kill(os.getpid(), 9)
model.generate(ids, max_tokens=1)
"""


def test_a_kill_in_mid_write_loses_only_the_newest(folder):
    assert subprocess.run([sys.executable, "-c", KILLED, QWEN, str(IDS[:150])], cwd=ROOT).returncode == -9
    assert list(folder.glob("*.partial"))
    reply, numbers = reloaded(QWEN, IDS[:160])
    assert reply.stats.cached_prompt_tokens == 100
    assert_same(numbers, uncached(QWEN, IDS[:160]))


@both_kinds
def test_a_cancelled_request_leaves_only_sound_files(source):
    with firewing.load(source, keep_prefixes="9MB") as model:
        layers = iter(range(len(engine_of(model).network.layers) * 3 + 1))
        with pytest.raises(Cancelled):
            model.generate(IDS[:50], cancelled=lambda: next(layers, None) is None, **GREEDY | {"max_tokens": 9})
    longer = IDS[:50] + restarted(source, IDS[:50], cap=False, max_tokens=9)[0].token_ids
    reply, numbers = reloaded(source, longer)
    assert reply.stats.cached_prompt_tokens >= 49
    assert_same(numbers, uncached(source, longer))


@both_kinds
def test_two_models_share_a_folder_that_is_cleared_under_them(source, folder):
    with firewing.load(source, keep_prefixes="9MB") as one, firewing.load(source, keep_prefixes="9MB") as other:
        for turn, model in enumerate([one, other] * 3):
            if turn == 3:
                shutil.rmtree(folder)
            reply, numbers = answer(model, IDS[: 30 * turn + 30])
            assert reply.stats.prefix_from == [None, "disk", "disk", "memory", "disk", "disk"][turn]
            assert_same(numbers, answer(model, IDS[: 30 * turn + 30], reuse_prefix=False)[1])


@pytest.mark.parametrize("fault", ["full", "read-only", "a file", "another's"])
def test_a_disk_that_refuses_fails_no_reply(fault, folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(code := errno.ENOSPC if fault == "full" else errno.EROFS, os.strerror(code))

    expected = uncached(GRANITE, IDS[:60])
    reloaded(GRANITE, IDS[:20])
    if fault == "a file":
        shutil.rmtree(folder)
        folder.touch()
    patches = {"full": ["firewing.engine.prefix_files.write_parts"], "read-only": ["tempfile.mkstemp", "os.utime"]}
    for name in patches.get(fault, ()):
        monkeypatch.setattr(name, refuse)
    if fault == "another's":
        monkeypatch.setattr("os.getuid", lambda: 12345)
    with firewing.load(GRANITE, keep_prefixes="9MB") as model, pytest.warns(match="cannot write") as heard:
        first, (reply, numbers) = answer(model, IDS[:40])[0], answer(model, IDS[:60])
    assert len(heard) == 1 and not list(folder.glob("*.partial"))
    assert (first.stats.prefix_from, reply.stats.prefix_from) == ("disk" if fault in patches else None, "memory")
    assert_same(numbers, expected)


def held(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@both_kinds
def test_the_cap_holds_and_the_longest_unused_goes(source, folder):
    prompts = [[n, *IDS[:100]] for n in range(3)]
    restarted(source, prompts[0])
    cap = held(folder) * 5 // 2
    for number in (1, 0, 2):
        restarted(source, prompts[number], cap)
        assert held(folder) <= cap
    reused = [restarted(source, it, store=False)[0].stats.cached_prompt_tokens for it in prompts]
    assert [it == 100 for it in reused] == [True, False, True]
    before = set(folder.iterdir())
    with pytest.warns(match="the cap is"):
        restarted(source, IDS, cap)
    assert set(folder.iterdir()) == before


def test_a_lowered_cap_holds_though_nothing_more_is_written(folder):
    restarted(GRANITE, IDS[:300])
    with pytest.warns(match="the cap is"):
        restarted(GRANITE, IDS[1:400], cap := held(folder) * 2 // 3)
    assert cap // 2 < held(folder) <= cap
    firewing.load(GRANITE, keep_prefixes=cap // 2).close()
    assert 0 < held(folder) <= cap // 2


def test_only_what_is_new_is_written_and_only_for_its_owner(folder):
    with firewing.load(GRANITE, keep_prefixes="9MB") as model:
        prompt, engine = [], engine_of(model)
        for turn in range(8):
            prompt += IDS[turn : turn + 30]
            prompt += answer(model, prompt)[0].token_ids
        answer(model, prompt[:-4])
        rows = len(prompt) * engine.network.footprint.token_state
        assert 0.95 * rows < engine.prefixes.store.folder.bytes_written == held(folder) < 1.05 * rows
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0] * 10


def test_a_large_mark_waits_for_enough_tokens_or_for_the_end(folder, monkeypatch):
    monkeypatch.setattr("firewing.engine.prefix_store.BYTES_A_TOKEN", 400)  # a snapshot is worth about 80 tokens
    with firewing.load(QWEN, keep_prefixes="9MB") as model:
        for length in range(30, 211, 30):
            answer(model, IDS[:length])
        assert sorted(int(file.name.split("-")[0]) for file in folder.glob("*.mark")) == [89, 179]
    assert reloaded(QWEN, IDS[:220])[0].stats.cached_prompt_tokens == 209


def test_nothing_is_kept_unless_asked(folder):
    with firewing.load(GRANITE) as model:
        answer(model, IDS[:20])
    assert reloaded(GRANITE, IDS[:20], reuse_prefix=False)[0].stats.prefix_miss == "reuse is off"
    assert not folder.exists()


@pytest.mark.parametrize("source", FAMILIES, ids=lambda source: source.name)
def test_an_unstored_request_uses_the_cache_and_writes_nothing(source, folder):
    restarted(source, IDS[:20])
    before = set(folder.iterdir())
    with firewing.load(source) as model:
        engine_of(model).prefixes.store = engine_of(LOADED[source]).prefixes.store
        replies = [answer(model, IDS[:length], store=False)[0] for length in (40, 60)]
        for other in range(MAX_ENTRIES):  # which evict it
            answer(model, [other, 7], store=False, max_tokens=1)
    assert [it.stats.prefix_from for it in replies] == ["disk", "memory"] and set(folder.iterdir()) == before


@pytest.mark.parametrize("draft", ["none", "mtp", "dflash2"])
def test_the_files_tell_nothing_of_an_unstored_request_that_began_alike(draft, folder, tmp_path):
    source = {"none": GRANITE, "dflash2": QWEN}.get(draft) or with_mtp_head(tmp_path / "m")
    draft = drafter_fixture(draft) if source == QWEN else draft

    def files_after(secret):
        with firewing.load(source, keep_prefixes=True) as model:
            answer(model, IDS[:40], store=False, draft=draft, max_tokens=1)
            answer(model, IDS[:40] + secret, store=False, draft=draft)
            assert not folder.exists()
            assert answer(model, [*IDS[:40], 199, 199], draft=draft, max_tokens=1)[0].stats.prefix_from == "memory"
        files = {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".lease"}
        shutil.rmtree(folder)
        return files

    assert files_after(IDS[100:130]) == files_after(IDS[200:230]) != {}


def clear(path):
    """As `firewing prefixes --clear` does."""
    for name in (folder := PrefixFolder(path)).sizes():
        folder.remove(name)


@pytest.mark.parametrize("source", FAMILIES, ids=lambda source: source.name)
@pytest.mark.parametrize("when", ["after", "during"])
def test_a_conversation_that_was_cleared_is_not_written_again(source, when, folder):
    with firewing.load(source, keep_prefixes=True) as model:
        model.generate(IDS[:30], observer=lambda _: when == "during" and clear(folder), **GREEDY)
        if when == "after":
            clear(folder)
        lease = PrefixFolder(folder).lease()  # as another process's next request does
    assert os.listdir(folder) == [lease]


def test_a_clear_stops_a_save_that_has_begun(folder, monkeypatch):
    monkeypatch.setattr(PrefixFolder, "evict_for", lambda *_: clear(folder))
    restarted(GRANITE, IDS[:200])
    assert not os.listdir(folder)


def test_the_cache_makes_room_before_a_prefix_is_read(monkeypatch):
    reloaded(GRANITE, IDS[:300])
    with firewing.load(GRANITE, keep_prefixes="9MB") as model:
        engine, events = engine_of(model), []
        monkeypatch.setattr(engine.memory, "resize_for", lambda demand: events.append(demand.context))
        engine.progress.listeners.append(lambda standing: events.append(standing.step))
        model.stream(IDS[:310])
        assert events[:2] == [310, "Loading a cached prefix"]


def made_up(keys):
    """A state whose numbers tell the tokens that they came from."""
    layer, sums = {"rows": KVCache(2, 1), "blocks": KVCache(1, 1, 3), "window": ConvState(2, 1)}, np.cumsum(keys)
    if keys:
        layer["rows"].write(0, mx.array(sums, mx.float32)[:, None, None] * mx.array([[1], [-1]]), 256)
        layer["blocks"].write(0, mx.array(sums[2::3], mx.float32)[:, None, None], 86)
        layer["window"].remember(mx.array([0, 0, *sums.tolist()], mx.float32)[:, None], False)
    return State([layer], list(keys))


def numbers_of(state):
    rows, blocks, window = state.layers[0].values()
    return rows.buffer[:, : len(state)].tolist(), blocks.buffer[:, : len(state) // 3].tolist(), window.rows.tolist()


@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=12), min_size=1, max_size=5), st.sampled_from([0, 4]))
def test_any_forks_come_back_as_they_were(tmp_path_factory, texts, lag):
    folder = PrefixFolder(tmp_path_factory.mktemp("prefixes"))
    for text in texts:
        files, state = StateFiles(folder, folder.names(), "key", numbered(text), lag), made_up(text)
        for file in [*files.new_blocks(state), files.new_snapshot(state, snapshot_of(state))]:
            file.write(folder)
    for text in texts:
        files = StateFiles(folder, folder.names(), "key", numbered(text), lag)
        assert numbers_of(files.restore(made_up([]), text, len(text))) == numbers_of(made_up(text))


def test_files_of_version_1_open():
    """They are `new_blocks` and `new_snapshot` of `made_up(text)`."""
    folder, text = PrefixFolder(FIXTURES / "prefixes-v1"), [3, 1, 4, 1, 5, 9, 2]
    files = StateFiles(folder, os.listdir(folder.path), "key", numbered(text), lag=4)
    assert numbers_of(files.restore(made_up([]), text, 7)) == numbers_of(made_up(text))


def test_progress_moves_at_every_layer():
    heard = []
    with firewing.load(GRANITE, progress=lambda *told: heard.append(told)) as model:
        heard.clear()
        model.generate(IDS[:120], max_tokens=3)
        layers, now = len(engine_of(model).network.layers), engine_of(model).progress.now
    assert sorted({done for _, done, _ in heard}) == [120 * n // layers for n in range(layers + 1)] and now is None
