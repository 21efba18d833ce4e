"""The families as people download them: odd shapes, conversions, FP8, pictures, drafts and the real configs."""

import contextlib
import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import tiny_families as families
from conftest import FAMILY_MODELS, FIXTURES, edit_json
from tiny_models import QWEN_ODD, perturbed_model

import firewing
from firewing.api.unloaded import UnloadedModel
from firewing.base.errors import CheckpointError, RequestError
from firewing.checkpoint.headers import header_bytes
from firewing.cli.checkpoints import twin
from firewing.engine.generate import forward
from firewing.loading.census import take_census
from firewing.loading.twins import FOUR_BITS, built_in_catalog, config_named
from firewing.loading.weight_map import WeightMap, build_network, check_config
from firewing.packing.packer import pack

TOLERANCE = 1e-3
GREEDY = dict(temperature=0, max_tokens=24, ignore_eos=True)


def logits_of(folder, ids, prompt):
    """The first `prompt` rows come from one pass, and the others from decoding."""
    with firewing.load(folder, precision="float32") as model:
        engine = firewing.api.model.engine_of(model)
        state, steps = engine.network.new_state(), [ids[:prompt], *([it] for it in ids[prompt:])]
        return np.concatenate([engine.network.logits(forward(engine, list(step), state).streams) for step in steps])


ODD = dict(hidden_size=42, num_attention_heads=3, num_key_value_heads=1, head_dim=22, moe_intermediate_size=19)
ODD_CONFIGS = [
    families.QWEN3 | ODD | dict(norm_topk_prob=False, tie_word_embeddings=True),
    families.QWEN35 | ODD | dict(linear_key_head_dim=10, linear_value_head_dim=7, shared_expert_intermediate_size=23),
    families.GEMMA4 | ODD | dict(global_head_dim=40, intermediate_size=27, sliding_window=70),
    families.GPT_OSS | ODD | dict(hidden_size=96, intermediate_size=160, sliding_window=65),
    QWEN_ODD | dict(model_type="qwen4_moe_text"),
]


@pytest.mark.parametrize("config", ODD_CONFIGS, ids=lambda config: config["model_type"])
def test_odd_shapes_agree_with_transformers_in_prefill_and_decode_past_the_sliding_window(config, tmp_path):
    pytest.importorskip("transformers")
    from firewing.research.parity.reference import reference_logits, reference_model

    if config["model_type"] == "gpt_oss":
        families.save_as_release(config, tmp_path, 5)
    else:
        perturbed_model(config, 5).save_pretrained(tmp_path)
    ids = np.random.default_rng(5).integers(320, size=420).tolist()
    assert np.abs(logits_of(tmp_path, ids, 270) - reference_logits(reference_model(tmp_path), ids)).max() < TOLERANCE


@pytest.mark.parametrize("name", sorted(folder.name for folder in (FIXTURES / "mlx").iterdir()))
def test_a_conversion_gives_the_logits_of_mlx_lm_and_of_transformers(name, tmp_path, copy_of):
    golden = np.load((folder := copy_of(f"mlx/{name}")) / "golden.npz")
    if name.startswith("gpt-oss"):  # mlx-lm rounds YaRN's range whatever the config says
        edit_json(folder / "config.json", lambda config: config["rope_scaling"].update(truncate=True))
    ids = golden["ids"].tolist()
    ours = logits_of(folder, ids, 30)
    assert np.abs(ours - golden["logits"]).max() < TOLERANCE
    assert np.array_equal(logits_of(pack(folder, tmp_path / "pack", "zstd").output, ids, 30), ours)
    pytest.importorskip("transformers")
    from firewing.research.parity.oracle import Oracle, Weights

    weight_map = UnloadedModel(folder).weight_map
    assert weight_map.layout.mode == "modified"
    with contextlib.closing(Weights(weight_map)) as weights:
        assert np.abs(ours - Oracle(weights, range(2), ids, np.arange(320)).logits).max() < TOLERANCE


def save_tensors(folder, tensors):
    dtypes = {mx.bfloat16: "BF16", mx.float32: "F32", mx.uint8: "F8_E4M3"}
    header = header_bytes({name: (dtypes[it.dtype], it.shape) for name, it in tensors.items()})
    data = (np.array(mx.contiguous(it).reshape(-1).view(mx.uint8)).tobytes() for it in tensors.values())
    (folder / "model.safetensors").write_bytes(header + b"".join(data))


@pytest.mark.parametrize("name", ["qwen35-small", "gemma4-small", "qwen3-small"])
def test_a_block_fp8_release_has_one_tensor_for_each_expert(name, copy_of):
    folder, tensors, ids = copy_of(name), {}, list(range(20))
    for key, it in mx.load(str(FIXTURES / name / "model.safetensors")).items():
        stem, _, last = key.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last, ())
        for n, expert in enumerate(it if parts else ()):
            tensors |= {f"{stem}.{n}.{p}.weight": w for p, w in zip(parts, mx.split(expert, len(parts)), strict=True)}
        tensors |= {} if parts else {key: it}
    codes = {
        key: mx.to_fp8(it * 256) for key, it in tensors.items() if key.endswith("_proj.weight") and "vis" not in key
    }
    save_tensors(folder, tensors | {key: mx.from_fp8(it, mx.float32) / 256 for key, it in codes.items()})
    dequantized = logits_of(folder, ids, 16)
    scales = {f"{key}_scale_inv": mx.full([-(-n // 128) for n in it.shape], 1 / 256) for key, it in codes.items()}
    save_tensors(folder, tensors | codes | scales)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=fp8))
    assert np.abs(logits_of(folder, ids, 16) - dequantized).max() < TOLERANCE


def test_qwen35_sees_images_and_video_as_transformers_does():
    messages = json.loads(str(np.load(FIXTURES / "qwen-vision/golden.npz")["cases"]))["mixed"]
    with firewing.load(FIXTURES / "qwen35-small") as model, contextlib.chdir(FIXTURES / "qwen-vision"):
        logits = model.logits(messages)[:, ::5]
    assert np.abs(logits - np.load(FIXTURES / "qwen35-small/golden.npz")["picture_logits"]).max() < TOLERANCE


def test_gemma_refuses_an_image():
    image = {"type": "image", "image": str(FIXTURES / "qwen-vision/tiny.png")}
    with firewing.load(FIXTURES / "gemma4-small") as model, pytest.raises(RequestError, match="takes only text"):
        model.generate([{"role": "user", "content": [image]}])


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_drafts_leave_the_answer_as_it_is(name, tmp_path):
    from firewing.loading.twins import bf16
    from firewing.models.dflash import DFlash
    from firewing.models.families import stored_shapes

    config = json.loads((FIXTURES / "qwen-small-drafters/dflash/config.json").read_text())
    config["dflash_config"]["target_layer_ids"], config["num_target_layers"] = [0, 1], 2
    shapes = stored_shapes(DFlash(config, UnloadedModel(FIXTURES / name).weight_map.network), "")
    values = (bf16(np.random.default_rng(0).normal(0, 0.1, shape)).tobytes() for _, shape in shapes.values())
    (tmp_path / "model.safetensors").write_bytes(header_bytes(shapes) + b"".join(values))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with firewing.load(FIXTURES / name) as model:
        prompt = list(range(9)) * 21
        plain = model.generate(prompt, draft="none", **GREEDY).token_ids
        for draft in ["lookup", tmp_path, *["mtp"] * (name == "qwen35-small")]:
            reply = model.generate(prompt, draft=draft, draft_tokens=3, reuse_prefix=False, **GREEDY)
            assert reply.token_ids == plain and (draft == "lookup" or reply.stats.drafted_tokens)


REAL = ["Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B", "gemma-4-26B-A4B-it", "gpt-oss-20b", "gpt-oss-120b"]


@pytest.mark.parametrize("name", REAL)
def test_a_built_in_config_is_the_real_config(name, family_files, tmp_path):
    configs = real, built_in = config_named(str(family_files / name)), config_named(name)
    theirs, ours = map(build_network, configs)
    same = {"layer_types": None} if "3.5" in name else {}
    assert replace(theirs.config, **same) == ours.config and theirs.windows == ours.windows
    assert all(np.array_equal(value, vars(ours.rotary)[key]) for key, value in vars(theirs.rotary).items())
    assert built_in_catalog(real, tmp_path).tensors == built_in_catalog(built_in, tmp_path).tensors


@pytest.mark.parametrize(
    "name, gigabytes, dense",
    [("Qwen3.5-122B-A10B", 68.7, 3.1), ("gemma-4-26B-A4B-it", 14.2, 1.4), ("gpt-oss-120b", 62.2, 0.9)],
)
def test_a_model_at_four_bits_opens_and_is_counted(name, gigabytes, dense, tmp_path):
    census = take_census(catalog := built_in_catalog(config_named(name) | FOUR_BITS, tmp_path))
    assert WeightMap(catalog).layout.mode == "modified" and "other" not in census.components
    assert (round(census.tensor_bytes / 1e9, 1), round(census.token_bytes["dense"] / 1e9, 1)) == (gigabytes, dense)


@pytest.mark.parametrize("four_bits", [False, True])
@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_a_synthetic_checkpoint_of_any_config_decodes(name, four_bits, tmp_path):
    twin(tmp_path / "twin", layers=2, like=str(FIXTURES / name), four_bits=four_bits)
    with firewing.load(tmp_path / "twin") as model:
        assert 0.3 < model.logits(list(range(20))).std() < 3


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("qwen3-small", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3-small", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen35-small", {"attn_output_gate": False}, "attn_output_gate"),
        ("gemma4-small", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4-small", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gpt-oss-small", {"swiglu_limit": 9.0}, "swiglu_limit"),
        ("gpt-oss-small", {"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(name, change, cause):
    config = config_named(str(FIXTURES / name))
    config.get("text_config", config).update(change)
    with pytest.raises(CheckpointError, match=cause):
        check_config(config)
