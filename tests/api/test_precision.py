"""`precision` and `kv_bits`: their defaults, and that every family, the spill, prefixes and plans follow them."""

import mlx.core as mx
import numpy as np
import pytest
from conftest import FAMILY_MODELS, FIXTURES, firewing_json, run_firewing
from metal_shim import emulated_metal

import firewing
from firewing.api.model import engine_of
from firewing.engine.generate import forward, prefill_passes
from firewing.engine.memory_plan import MemoryPlan
from firewing.engine.prefix_cache import rewound, snapshot_of
from firewing.models.state import KVCache, kv_cache_of
from firewing.ops.backend import ROUNDING, backends, cpu_kernels, using
from firewing.packing.packer import pack
from firewing.planning.plan import make_plan
from firewing.planning.speed import machine_profile
from firewing.storage.experts import StreamedExperts

pytestmark = pytest.mark.skipif(not cpu_kernels(), reason="only the CPU rounds activations, and promises the same bits")

GREEDY = dict(temperature=0, max_tokens=8, ignore_eos=True, draft="none")
IDS = np.random.default_rng(0).integers(150, size=600).tolist()
MODELS = ["granite-small", "qwen-small", "qwen-odd", *FAMILY_MODELS]
QUANTIZED = [f"gguf/{name}.gguf" for name in ("granite", "qwen", "qwen35", "gemma4", "gpt-oss", "qwen3-00001-of-00003")]
narrow = pytest.mark.parametrize("kv_bits", [16, 8])


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("FIREWING_CACHE", str(tmp_path / "cache"))


def widths(source, **options):
    with firewing.load(source, **options) as model:
        stats = model.generate(IDS[:5], **GREEDY).stats
        held = {8 * rows.buffer.itemsize for rows in kv_cache_of(engine_of(model).network.new_state().layers)}
    assert held == {stats.kv_bits}
    return stats.activation_bits, stats.kv_bits


@pytest.mark.parametrize(
    "name, options, expected",
    [
        ("granite-small", {}, (32, 32)),
        ("granite-small", {"kv_bits": 8}, (32, 8)),
        ("gguf/granite-bf16.gguf", {}, (32, 32)),
        ("gguf/granite.gguf", {}, (8, 16)),
        ("gguf/granite.gguf", {"kv_bits": 32}, (8, 32)),
        ("gguf/granite.gguf", {"precision": " Float32"}, (32, 32)),
        ("gguf/granite.gguf", {"precision": "float32", "kv_bits": np.int64(16)}, (32, 16)),
        ("gpt-oss-small", {}, (16, 16)),
    ],
)
def test_a_reply_says_what_was_used(name, options, expected):
    assert widths(FIXTURES / name, **options) == expected


def test_only_the_cpu_rounds_activations_and_an_exact_pack_rounds_nothing(tmp_path):
    with using("mlx"):
        assert widths(FIXTURES / "gguf/granite.gguf") == (32, 16)
    assert widths(pack(FIXTURES / "granite-small", tmp_path / "pack", "lossless").output) == (32, 32)


@pytest.mark.parametrize(
    "options",
    [{"precision": it} for it in ("int8", "", None, 32)] + [{"kv_bits": it} for it in (4, 0, True, "16", 16.5)],
)
def test_a_wrong_option_is_refused_before_the_model_is_looked_for(options):
    with pytest.raises(firewing.RequestError, match=f"{min(options)} is .* but must be"):
        firewing.load("no/such-model", **options)


def logits(source, ids=IDS[:300], **options):
    with firewing.load(source, **options) as model:
        return model.logits(ids)


def typical_error(found, expected):
    """The median, since a changed route moves a few rows far."""
    return np.median(np.abs(found - expected)) / expected.std()


@pytest.mark.parametrize("name", MODELS)
def test_each_family_loses_little_to_a_narrow_cache(name):
    wide, *narrower = (logits(FIXTURES / name, precision="float32", kv_bits=bits) for bits in (32, 16, 8))
    at_16, at_8 = (typical_error(it, wide) for it in narrower)
    assert 0 < at_16 < 2e-4 and 10 * at_16 < at_8 < 0.05


def test_so_does_a_diffusion_model():
    found = []
    for bits in (32, 16):
        with firewing.load(FIXTURES / "gemma-small", kv_bits=bits) as model:
            found.append(model.denoise(IDS[:150], IDS[:16]))
    assert 0 < typical_error(*found) < 2e-4


@pytest.mark.parametrize("name", [*QUANTIZED, "gpt-oss-small"])
def test_rounded_activations_lose_little(name):
    exact, rounded = (logits(FIXTURES / name, IDS[:60], precision=it, kv_bits=32) for it in ("float32", "auto"))
    assert 0 < typical_error(rounded, exact) < (0.05 if name in QUANTIZED else 2e-4)


@narrow
@pytest.mark.parametrize("name", [*QUANTIZED, "gpt-oss-small"])
def test_steps_drafts_and_budgets_change_no_bit(name, kv_bits):
    with firewing.load(FIXTURES / name, kv_bits=kv_bits) as model:
        whole, engine = model.logits(IDS[:150]), engine_of(model)
        engine.memory.slot_limit = 2
        engine.cache.resize(0)
        with engine_of(model).borrowed():
            state = engine.network.new_state()
            for right, wrong in [(60, 0), (1, 0), (1, 0), (2, 3), (1, 5), (7, 0), (70, 0), (1, 0), (3, 1)]:
                first = len(state)
                snapshot = rewound(state, snapshot_of(state), take=False)  # which the next write must leave alone
                streams = forward(engine, [*IDS[first : first + right], *[7] * wrong], state, bool(wrong)).streams
                state.keep(first + right)
                assert np.array_equal(engine.network.logits(streams[:right]), whole[first : first + right])
                assert len(snapshot) == first


@pytest.mark.parametrize("name", ["granite-small", "gguf/qwen3-00001-of-00003.gguf", "gpt-oss-small", "qwen35-small"])
def test_decoding_from_captured_graphs_across_growth_and_snapshots_changes_no_bit(name):
    with firewing.load(FIXTURES / name) as model:
        whole, engine = model.logits(IDS[:262]), engine_of(model)

        def step(state, token):
            return np.array(engine.network.logits(forward(engine, [token], state).streams))[0]

        with engine_of(model).borrowed():
            list(prefill_passes(engine, IDS[:250], state := engine.network.new_state()))
            for position in range(250, 262):
                if position % 4 == 0:  # a copy goes another way, and the first must not see that
                    other = rewound(state, snapshot_of(state), take=False)
                    found, _ = step(state, IDS[position]), step(other, 7)
                else:
                    found = step(state, IDS[position])
                assert np.array_equal(found, whole[position])
            tapes = [layer.graphs["caches"][0] for layer in engine.network.layers if layer.plain]
        assert tapes and all(tape.whole for tape in tapes)


@narrow
def test_a_narrow_cache_spills_with_the_same_bits_and_fewer_bytes(monkeypatch, kv_bits):
    whole, sizes = logits(FIXTURES / "qwen-small", IDS, kv_bits=kv_bits), {}
    monkeypatch.setattr(MemoryPlan, "resident_tokens", 256)
    for bits in (32, kv_bits):
        with firewing.load(FIXTURES / "qwen-small", kv_bits=bits) as model:
            found, engine = model.logits(IDS), engine_of(model)
            sizes[bits] = engine.memory.pages.size
            assert engine.memory.plan.spilled(len(IDS)) == sizes[bits]
    assert np.array_equal(found, whole) and 0 < sizes[kv_bits] < 0.7 * sizes[32]


@narrow
@pytest.mark.parametrize("name", ["granite-small", "qwen-small", "gemma4-small", "gguf/granite.gguf"])
def test_a_prefix_on_the_disk_serves_its_own_precision_and_no_other(name, kv_bits):
    def answer(ids, keep=True, **options):
        with firewing.load(FIXTURES / name, keep_prefixes=keep, **{"kv_bits": kv_bits} | options) as model:
            return model.generate(ids, top_logprobs=3, **GREEDY)

    longer = IDS[:300] + answer(IDS[:300]).token_ids + IDS[300:320]
    assert answer(longer, kv_bits=32).stats.cached_prompt_tokens == 0
    if name in QUANTIZED:
        assert answer(longer, precision="float32").stats.cached_prompt_tokens == 0
    reused = answer(longer)
    assert reused.stats.prefix_from == "disk" and reused.logprobs == answer(longer, keep=False).logprobs


@narrow
@pytest.mark.parametrize("name", MODELS)
def test_the_footprint_falls_by_what_the_state_does(name, kv_bits):
    def sizes(bits):
        with firewing.load(FIXTURES / name, kv_bits=bits) as model, engine_of(model).borrowed():
            state = (engine := engine_of(model)).network.new_state()
            list(prefill_passes(engine, IDS[:512], state))
            held = [(isinstance(it, KVCache), it.buffer.nbytes) for it in kv_cache_of(state.layers)]
            planned = engine.memory.plan.footprint
            growing, fixed = (sum(size for grows, size in held if grows == kind) for kind in (True, False))
            return np.array([512 * planned.token_state - growing, planned.fixed_state - fixed]), growing

    (spare, wide), (narrow_spare, narrowed) = sizes(32), sizes(kv_bits)
    assert (spare == narrow_spare).all() and (spare >= 0).all() and narrowed < 0.7 * wide


def test_a_plan_follows_the_cache():
    mac, source = machine_profile("m1-mini-16gb"), "Qwen/Qwen3.8-Flash-Next"
    wide, half = (make_plan(source, None, 8192, mac, kv_bits=bits).memory for bits in (None, 16))
    assert (wide["kv_bits"], half["kv_bits"]) == (32, 16) and half["cache_slots"] > wide["cache_slots"]
    assert wide["ledger"]["context"] - half["ledger"]["context"] == 8192 * 12 * 2 * 2 * (1024 - 528)


@narrow
def test_metal_agrees_with_the_cpu(kv_bits):
    expected = logits(FIXTURES / "granite-small", IDS[:12], kv_bits=kv_bits)
    with emulated_metal():
        assert typical_error(logits(FIXTURES / "granite-small", IDS[:12], kv_bits=kv_bits), expected) < 1e-3


def test_the_commands_take_both_options(tmp_path):
    source, options = FIXTURES / "gguf/granite.gguf", ["--precision", "float32", "--kv-bits", 8]
    said = run_firewing("generate", "Hi", "--model", source, "--max-tokens", 2).stderr
    assert "8-bit activations | 16-bit KV cache | modified mode" in said
    reply = firewing_json("generate", "Hi", "--model", source, "--max-tokens", 2, *options)
    (sample,) = firewing_json("bench", source, "--cold", 1, "--warm", 0, "--max-tokens", 2, *options)["samples"]
    score = firewing_json("score", FIXTURES / "reference-v1.jsonl.zst", "--model", FIXTURES / "granite-small", *options)
    (text := tmp_path / "text.txt").write_text("One line, and another.")
    results = reply["stats"], sample, score, firewing_json("perplexity", text, "--model", source, *options)
    assert all((it["activation_bits"], it["kv_bits"]) == (32, 8) for it in results)
    assert firewing_json("plan", source, "--machine", "m1-mini-16gb", *options)["memory"]["kv_bits"] == 8
    for command in ("chat", "serve"):
        assert "kv_bits is 4, but must be" in run_firewing(command, "--model", source, "--kv-bits", 4).stderr


def test_a_recording_is_resumed_only_at_its_own_precision(tmp_path):
    (requests := tmp_path / "requests.jsonl").write_text('{"prompt": "Hi"}\n{"prompt": "Ho"}\n')
    command = "score", tmp_path / "r.jsonl", "--record", requests, "--model", FIXTURES / "granite-small"
    command += "--max-tokens", 2, "--resume"
    assert firewing_json(*command, "--kv-bits", 8, "--cases", 1)["cases"] == 1
    assert "another model or precision" in run_firewing(*command).stderr
    assert firewing_json(*command, "--kv-bits", 8)["cases"] == 2


def test_exact_experts_for_a_prompt_keep_their_own_activations(tmp_path, monkeypatch):
    source, call, seen = FIXTURES / "gpt-oss-small", StreamedExperts.__call__, set()

    def watched(self, x, *arguments, **options):
        seen.add((self.cache is engine_of(model).exact.cache, self.activation_bits))
        return call(self, x, *arguments, **options)

    with firewing.load(pack(source, tmp_path / "pack", "q4").output, prompts_from=source) as model:
        monkeypatch.setattr(StreamedExperts, "__call__", watched)
        model.generate(IDS[:20], **GREEDY)
    assert seen == {(True, 16), (False, 8)}


@pytest.mark.skipif(ROUNDING not in backends(opt_in=True), reason="needs AVX-512 BF16")
def test_float32_is_refused_by_kernels_that_round():
    with using(ROUNDING), pytest.raises(firewing.RequestError, match="Unset FIREWING_KERNELS"):
        firewing.load(FIXTURES / "granite-small", precision="float32")


def test_a_model_does_not_inherit_the_buffers_that_another_kept_for_its_prefill():
    with firewing.load(FIXTURES / "granite-small") as model:
        logits(FIXTURES / "qwen-small", IDS)
        model.generate([1], **GREEDY)
        usual = engine_of(model).memory.plan.buffer_cache
        assert mx.set_cache_limit(usual) == usual
