"""GGUF files that llama.cpp made, through the loader and the commands."""

import shutil
from contextlib import suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest
from conftest import FIXTURES
from ggufs import GGUF, rewritten, with_type
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tiny_ggufs import RECIPES, fixture_file, head_logits

import firewing
from firewing.api.unloaded import UnloadedModel
from firewing.base.errors import CheckpointError, FirewingError, RequestError
from firewing.checkpoint.catalog import read_catalog
from firewing.checkpoint.gguf import READ_TYPES, read_gguf
from firewing.engine.engine import Engine
from firewing.engine.generate import forward, prefill_passes
from firewing.loading.gguf import tensor_maps
from firewing.loading.weight_map import read_weight_map, weight_map_of

CATALOGS = {name: read_catalog(fixture_file(name), check_drift=False) for name in RECIPES}


def test_the_fixtures_cover_every_tensor_map_and_every_type():
    assert {it.metadata["general.architecture"] for it in CATALOGS.values()} == set(tensor_maps())
    assert {it.dtype for catalog in CATALOGS.values() for it in catalog.tensors.values()} == set(READ_TYPES)
    assert CATALOGS["qwen35"].tensors["blk.0.ssm_out.weight"].dtype == "Q4_K"  # one block spans eight heads


@pytest.mark.parametrize("name", RECIPES)
def test_logits_are_those_of_transformers_with_the_dequantized_weights(name):
    golden, results = np.load(GGUF / f"{name}.npz"), []
    for slots in (None, 2):
        engine, ids = Engine(read_weight_map(fixture_file(name)), slots=slots), golden["ids"].tolist()
        state = engine.network.new_state()
        steps = [*prefill_passes(engine, ids[:33], state), *(forward(engine, [token], state) for token in ids[33:])]
        results.append(np.concatenate([engine.network.logits(it.streams) for it in steps]))
        engine.close()
    assert np.abs(results[0] - golden["logits"]).max() < 1e-3 and np.array_equal(*results)
    assert engine.mode == "modified"


@pytest.mark.parametrize("name", ["qwen", "qwen35"])
def test_the_last_block_is_an_mtp_head(name):
    golden, options = np.load(GGUF / f"{name}.npz"), dict(max_tokens=12, temperature=0, ignore_eos=True)
    assert (
        np.abs(head_logits(read_weight_map(fixture_file(name)), golden["ids"].tolist()) - golden["head"]).max() < 1e-3
    )
    with firewing.load(fixture_file(name)) as model:
        plain, drafted = (model.generate("Hi", draft=draft, **options) for draft in ("none", "mtp"))
    assert plain.token_ids == drafted.token_ids


def test_a_bf16_file_gives_the_bits_of_its_original():
    results = []
    for source in (FIXTURES / "granite-small", GGUF / "granite-bf16.gguf"):
        with firewing.load(source) as model:
            reply = model.generate("Flash cells, naïve caches", max_tokens=12, temperature=0)
            results.append((reply.prompt_ids, reply.token_ids, reply.mode, model.logits(reply.prompt_ids).tobytes()))
    assert results[0] == results[1] and reply.mode == "exact"


def with_types(catalog, dense, experts):
    types = {
        name: experts if "_exps.weight" in name else dense for name, it in catalog.tensors.items() if it.dtype != "F32"
    }
    return replace(
        catalog, tensors={name: replace(it, dtype=types.get(name, "F32")) for name, it in catalog.tensors.items()}
    )


@pytest.mark.parametrize(
    "name, dense, experts, mode",
    [
        ("gpt-oss", "BF16", "MXFP4", "exact"),
        ("gpt-oss", "F16", "MXFP4", "modified"),
        ("qwen35", "BF16", "BF16", "exact"),
        ("qwen35", "BF16", "MXFP4", "modified"),
    ],
)
def test_only_the_publishers_own_types_are_exact(name, dense, experts, mode):
    assert weight_map_of(with_types(CATALOGS[name], dense, experts)).layout.mode == mode


def test_an_older_file_has_no_merged_tensors_no_head_and_no_list_of_layers(tmp_path):
    stored, changes = {it.name: it for it in gguf.GGUFReader(GGUF / "qwen.gguf").tensors}, {}
    cuts = {"attn_qkv_gate": ("attn_qkv", "attn_gate", -96), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", -6)}
    cuts |= {f"hc_{it}_down_inject": (f"hc_{it}_down", f"hc_{it}_inject", -4) for it in ("attn", "ffn")}
    for name, it in stored.items():
        if name.startswith("blk.2.") or (merged := name.split(".")[-2]) in cuts:
            changes[name] = None
        if not name.startswith("blk.2.") and merged in cuts:
            for part, rows in zip(cuts[merged][:2], np.split(it.data, [cuts[merged][2]]), strict=True):
                changes[name.replace(merged, part)] = rows, None, it.tensor_type
    keys = {
        "block_count": 2,
        "nextn_predict_layers": None,
        "attention.recurrent_layers": None,
        "full_attention_interval": 2,
    }
    keys = {f"qwen4exp.{key}": value for key, value in (keys | {"attention.compress_ratios": [0, 4]}).items()}
    golden = np.load(GGUF / "qwen.npz")
    with firewing.load(rewritten("qwen.gguf", tmp_path / "old.gguf", keys, changes), precision="float32") as model:
        assert np.abs(model.logits(golden["ids"].tolist()) - golden["logits"]).max() < 1e-3
        with pytest.raises(RequestError, match="no MTP head"):
            model.generate("Hi", draft="mtp")


NORM = "blk.0.attn_norm.weight"


@pytest.mark.parametrize(
    "name, keys, tensors, cause",
    [
        ("granite", {"general.architecture": "llama"}, {}, "architecture 'llama'.*granitemoe"),
        ("granite", {"general.architecture": "clip"}, {}, "vision tower"),
        ("granite", {"general.type": "adapter"}, {}, "adapter"),
        ("granite", {"prism.hadamard.version": 1}, {}, "rotated"),
        ("granite", {"granitemoe.rope.scaling.type": "linear"}, {}, "rope.scaling.type is 'linear'"),
        ("granite", {"granitemoe.block_count": 1}, {}, "holds 'blk.1.*no use"),
        ("granite", {"granitemoe.expert_count": 5}, {}, "has shape .* its header implies"),
        ("granite", {"granitemoe.expert_used_count": 5}, {}, r"m\.gguf: .*more experts"),
        ("granite", {"tokenizer.ggml.pre": "llama-bpe"}, {}, "pre-tokenizer 'llama-bpe'"),
        ("granite", {"general.sampling.top_p": 7.0}, {}, "recommends.*top_p"),
        ("granite", {}, {"blk.0.attn_q.bias": NORM}, "q_proj.bias.*no use"),
        ("granite", {}, {"blk.0.ffn_up_exps.scale": NORM}, "ffn_up_exps.scale.*no use"),
        ("granite", {}, {"blk.1.ffn_up_exps.weight": None}, "lacks the tensor"),
        ("gpt-oss", {"general.architecture": "gptoss"}, {}, "Ollama.*MXFP4"),
        ("qwen35", {}, {"blk.0.ssm_dt.bias": None, "blk.0.ssm_dt": "blk.0.ssm_dt.bias"}, "Ollama.*Q4_K_M"),
        ("qwen35", {}, {"v.blk.0.ln1.weight": NORM}, "Ollama"),
        ("qwen", {}, {"blk.0.attn_gate.weight": "blk.0.attn_qkv_gate.weight"}, "both by itself and merged"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 1}, {}, "num_kv_shared_layers"),
        ("gemma4", {"gemma4.rope.scaling.factor": 2.0}, {}, "rope.scaling.factor"),
        ("gemma4", {"gemma4.rope.dimension_count": 8}, {}, "rope.dimension_count"),
        ("granite", {"granitemoe.rope.scale_linear": 2.0}, {}, "rope.scale_linear"),
        ("gpt-oss", {"gpt-oss.rope.freq_base_swa": 5.0}, {}, "freq_base_swa"),
        ("gemma4", {}, {"rope_freqs.weight": (np.full(16, 2, np.float32),)}, "not the partial rotation"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, name, keys, tensors, cause):
    with pytest.raises(CheckpointError, match=cause) as refusal:
        firewing.load(rewritten(f"{name}.gguf", tmp_path / "m.gguf", keys, tensors))
    assert "config.json" not in str(refusal.value)


VALUES = st.sampled_from([None, 0, -1, 1, 3, 2**31, 2**64 - 1, 0.5, float("nan"), "", "yarn", True, [], ["a"], [0, 9]])


@settings(max_examples=150)
@given(st.sampled_from(list(RECIPES)), st.data(), VALUES)
def test_any_setting_may_be_anything(name, data, value):
    metadata = CATALOGS[name].metadata
    key = data.draw(st.sampled_from([key for key in metadata if not key.startswith(("tokenizer.", "split."))]))
    changed = {key: it for key, it in (metadata | {key: value}).items() if it is not None}
    with suppress(CheckpointError):
        assert weight_map_of(replace(CATALOGS[name], metadata=changed)).expert_store().slot_bytes > 0


def test_gemma_uses_a_head_that_the_file_has(tmp_path):
    embedding = next(it for it in gguf.GGUFReader(GGUF / "gemma4.gguf").tensors if it.name == "token_embd.weight")
    head, golden = -gguf.dequantize(embedding.data, embedding.tensor_type), np.load(GGUF / "gemma4.npz")
    file = rewritten("gemma4.gguf", tmp_path / "m.gguf", tensors={"output.weight": (head,)})
    with firewing.load(file, precision="float32") as model:
        assert np.abs(model.logits(golden["ids"].tolist()) + golden["logits"]).max() < 1e-3


def test_the_file_gives_the_stop_tokens_and_the_sampling_and_takes_only_text(tmp_path):
    file = rewritten("qwen35.gguf", tmp_path / "blob", {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    defaults = (unloaded := UnloadedModel(file)).defaults
    assert (defaults["temperature"], defaults["top_k"]) == (0.6, 20) and 258 in unloaded.stop_ids
    Image.new("RGB", (64, 64)).save(picture := tmp_path / "picture.png")
    with firewing.load(file) as model, pytest.raises(FirewingError, match="(?i)only text|text only"):
        model.generate([{"role": "user", "content": [{"type": "image", "image": str(picture)}]}])


def test_the_commands_take_a_model_in_parts(run, tmp_path):
    first, second, _ = (tmp_path / shutil.copy(part, tmp_path) for part in sorted(GGUF.glob("qwen3-*")))
    census, tensors = run("census", first), read_gguf(first).tensors
    assert (census["tensors"], census["tensor_bytes"]) == (len(tensors), sum(it.nbytes for it in tensors))
    routed = sum(it.nbytes for it in tensors if "_exps" in it.name)
    assert census["token_bytes"]["experts"] == routed * 2 // 5 and "other" not in census["components"]
    assert run("plan", tmp_path)["disk"]["model_bytes"] == sum(it.stat().st_size for it in tmp_path.glob("*.gguf"))
    for arguments in (("pack", first, tmp_path / "pack"), ("check", first), ("trial", first, tmp_path / "trial")):
        assert "needs the publisher's release" in run(*arguments)
    assert "own file" in run("lock", first, "--output", second)
    assert run("lock", first, "--output", lock := tmp_path / "m.lock")["files"] == 3
    shutil.copy(GGUF / "gemma4.gguf", tmp_path)  # a neighbour is no part of the model
    assert run("verify", first)["ok"] and "is not in the lock" in run(
        "verify", tmp_path / "gemma4.gguf", "--lock", lock
    )
    assert (
        run("generate", "Hi", "--model", first, "--max-tokens", 2, "--trace", tmp_path / "t.jsonl")["mode"]
        == "modified"
    )
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    assert f"{second.name} has been changed" in run("generate", "Hi", "--model", first)
    assert f"{second.name} has the SHA-256" in run("verify", first)


def test_a_type_that_is_not_read_is_named(run, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(
        with_type((GGUF / "granite.gguf").read_bytes(), "blk.0.attn_q.weight", 35)
    )
    assert "type TQ2_0, which Firewing does not read" in run("generate", "Hi", "--model", file)
