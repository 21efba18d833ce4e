"""Conversions that people download, made with MLX's own quantizer and checked against their dequantized weights."""

import inspect
import json
import re
from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES, edit_json, firewing_json, run_firewing

import firewing
from firewing.base.errors import CheckpointError, RequestError
from firewing.checkpoint.catalog import read_catalog
from firewing.checkpoint.headers import header_bytes
from firewing.checkpoint.manifest import read_manifest
from firewing.cli.main import build_app, main
from firewing.engine.engine import Engine
from firewing.engine.prefill_weights import StreamedTower
from firewing.loading.weight_map import WeightMap, build_network
from firewing.packing.packer import pack

IDS = list(range(250, 270))
DTYPES = {mx.bfloat16: "BF16", mx.float16: "F16", mx.float32: "F32", mx.uint32: "U32", mx.int64: "I64"}
PREFIX, TABLE = "model.language_model.", "layers.1.ple.ple_embedding.ngram_embedding"


def release(name="qwen-small"):
    return {key: it for file in (FIXTURES / name).glob("*.safetensors") for key, it in mx.load(str(file)).items()}


def dtype_of(key, values):
    return DTYPES.get(values.dtype, "U8" if key.endswith(".scales") else "F8_E4M3")


def save(folder, tensors, name="qwen-small", **config):
    folder.mkdir()
    header = header_bytes({key: (dtype_of(key, it), it.shape) for key, it in tensors.items()})
    data = (np.array(mx.contiguous(it).reshape(-1).view(mx.uint8)).tobytes() for it in tensors.values())
    (folder / "model.safetensors").write_bytes(header + b"".join(data))
    (folder / "config.json").write_text(json.dumps(read_catalog(FIXTURES / name).config | config))
    return folder


def run(folder, **options):
    with firewing.load(folder, precision="float32", **options) as model:
        return model.logits(IDS), model.mode


def is_gain(name):
    return "norm" in name and "linear_attn" not in name and "visual" not in name


def as_mlx(
    tmp_path, prefix="language_model.model.", shift=0.0, shards="shard_", per_head=False, name="qwen-small", modes=()
):
    """A conversion that mixes these modes, or every affine width and group, and a release of its values in float32."""
    theirs, dequantized, turn = {}, {}, iter(range(10**6))

    def put(key, values):
        """Returns the values that the stored tensor stands for."""
        if values.ndim < 2 or values.shape[-1] % 32:
            theirs[key] = values
            return values
        number = next(turn)
        if modes:
            mode = modes[number % len(modes)]
            theirs[key], theirs[key[:-6] + "scales"] = parts = mx.quantize(values, mode=mode)
            return mx.dequantize(*parts, mode=mode, dtype=mx.float32)
        bits, group = (4, 8, 6, 3, 5, 2)[number % 6], 64 if number % 4 and values.shape[-1] % 64 == 0 else 32
        codes, scales, biases = mx.quantize(values.astype(mx.float16 if number % 5 else mx.bfloat16), group, bits)
        theirs.update({key: codes, key[:-6] + "scales": scales, key[:-6] + "biases": biases})
        return mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits)

    source = release(name)
    for old, values in sorted(source.items()):
        key = re.sub(r"^model\.(language_model\.)?", prefix, old).replace("lm_head", "language_model.lm_head")
        key = key.replace("shard_", shards)
        if per_head and (values.dtype == mx.int64 or "shard_" in old or "block_inject" in old):
            dequantized.setdefault(old, values)
        elif per_head and (inject := old.replace("input_mix_weight_down", "block_inject_weight")) in source.keys() - {
            old
        }:
            dequantized[old], dequantized[inject] = mx.split(
                put(key, mx.concatenate([values, source[inject]])), [len(values)]
            )
        elif stem := re.match(r"(.*)\.(experts\.gate_up_proj|input_linear\.weight)$", key):
            halves = zip(("gate", "up"), mx.split(values, 2, axis=1), strict=True)
            dequantized[old] = mx.concatenate([put(f"{stem[1]}.switch_mlp.{n}_proj.weight", it) for n, it in halves], 1)
        elif stem := re.match(r"(.*)\.(experts\.down_proj|output_linear\.weight)$", key):
            dequantized[old] = put(f"{stem[1]}.switch_mlp.down_proj.weight", values)
        elif "conv1d" in key:
            dequantized[old], theirs[key] = values, values.swapaxes(1, 2)
        elif is_gain(key) and shift:
            theirs[key] = (values.astype(mx.float32) + shift).astype(mx.bfloat16)
            dequantized[old] = theirs[key].astype(mx.float32) - 1
        else:
            dequantized[old] = put(key, values)
    if per_head:
        whole = mx.concatenate([source[f"{PREFIX}{TABLE}.shard_{n}.weight"] for n in range(4)])
        sizes = source[PREFIX + TABLE.replace("ngram_embedding", "ngram_heads_vocab_sizes")].tolist()
        for head, rows in enumerate(mx.split(whole, np.cumsum(sizes).tolist())[:-1]):
            theirs[f"{prefix}{TABLE}.{head}.weight"] = rows
    config = {"quantization": {"bits": 4, "group_size": 64}, "model_file": "never_run.py"}
    return save(tmp_path / "theirs", theirs, name, **config), save(tmp_path / "decoded", dequantized, name)


def assert_stands_for(theirs, dequantized, **options):
    logits, mode = run(theirs, **options)
    np.testing.assert_allclose(logits, run(dequantized)[0], atol=2e-3)
    assert mode == "modified"
    return logits


@pytest.mark.parametrize(
    "dialect",
    [
        {},
        {"shift": 1, "shards": "shards."},
        {"shift": 1, "prefix": "model.", "per_head": True},
        {"prefix": "model.", "name": "granite-small"},
        {"modes": ["nvfp4", "mxfp8", "mxfp4"]},
        {"shift": 1, "prefix": "model.", "per_head": True, "modes": ["mxfp8", "nvfp4"]},
    ],
    ids=["raw", "shifted", "per-head", "granite", "modes", "modes per-head"],
)
def test_an_mlx_conversion_loads_in_place_and_can_be_packed(tmp_path, dialect):
    theirs, dequantized = as_mlx(tmp_path, **dialect)
    logits = assert_stands_for(theirs, dequantized)
    packed, mode = run(pack(theirs, tmp_path / "pack", "zstd").output)
    assert np.array_equal(packed, logits) and mode == "modified"


def test_a_convention_that_cannot_be_told_is_refused_until_it_is_settled(tmp_path, monkeypatch):
    theirs, dequantized = as_mlx(tmp_path, shift=0.5)
    with pytest.raises(CheckpointError, match="--norms shifted"):
        firewing.load(theirs)
    with pytest.raises(RequestError, match="raw, shifted or auto"):
        firewing.load(theirs, norms="plus")
    assert not np.allclose(
        assert_stands_for(theirs, dequantized, norms="shifted"), run(theirs, norms="raw")[0], atol=0.1
    )
    assert_stands_for(pack(theirs, tmp_path / "mistaken", norms="raw").output, dequantized, norms="shifted")
    assert_stands_for(pack(theirs, tmp_path / "pack", norms="shifted").output, dequantized)
    monkeypatch.setenv("FIREWING_NORMS", " Shifted ")
    assert_stands_for(theirs, dequantized)
    assert WeightMap(read_catalog(FIXTURES / "qwen-small")).norms == "raw"


def test_every_command_that_loads_takes_the_convention(tmp_path):
    takers = {
        it.name for it in build_app([]).registered_commands if "norms" in inspect.signature(it.callback).parameters
    }
    assert takers >= {"generate", "plan", "check", "pack", "score", "bench", "routes"}
    theirs, dequantized = as_mlx(tmp_path, shift=0.5)
    (ids := tmp_path / "ids.json").write_text(json.dumps(IDS))
    asked = "generate", "--model", theirs, "--ids", ids, "--max-tokens", 8, "--temperature", 0, "--ignore-eos"
    assert "--norms shifted" in run_firewing(*asked).stderr
    expected = firewing.load(dequantized).generate(IDS, max_tokens=8, temperature=0, ignore_eos=True).token_ids
    assert firewing_json(*asked, "--norms", "Shifted")["token_ids"] == expected
    brief = "--prompt-tokens", 4, "--max-tokens", 2, "--cold", 1, "--warm", 0  # in a process of its own
    assert firewing_json("bench", theirs, *brief, "--norms", "shifted")["mode"] == "modified"


def as_fp8(tmp_path, block, scale_type):
    theirs, dequantized = {}, release()

    def put(key, values):
        scales = mx.random.uniform(0.002, 0.008, [-(-size // block) for size in values.shape]).astype(scale_type)
        spread = mx.repeat(mx.repeat(scales, block, 0), block, 1)[: values.shape[0], : values.shape[1]]
        theirs[key], theirs[f"{key}_scale_inv"] = mx.to_fp8(values.astype(mx.float32) / spread), scales
        return mx.from_fp8(theirs[key], mx.float32) * spread

    mx.random.seed(0)
    for key, values in list(dequantized.items()):
        if stem := re.match(r"(.*\.experts)\.(gate_up|down)_proj$", key):
            parts = stem[2].split("_")
            each = [enumerate(half) for half in (mx.split(values, 2, axis=1) if len(parts) == 2 else [values])]
            stacks = zip(parts, each, strict=True)
            stacks = [[put(f"{stem[1]}.{n}.{part}_proj.weight", it) for n, it in stack] for part, stack in stacks]
            dequantized[key] = mx.concatenate([mx.stack(stack) for stack in stacks], axis=1)
        elif "shard_" in key:
            theirs[key] = mx.to_fp8(values.astype(mx.float32) * 64 / 3)
            theirs[f"{PREFIX}{TABLE}.weight_scale"] = mx.array([3 / 64], mx.bfloat16)
            dequantized[key] = mx.from_fp8(theirs[key], mx.float32) * 3 / 64
        else:
            theirs[key] = values
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [block, block]}}
    return save(tmp_path / "theirs", theirs, **config), save(tmp_path / "decoded", dequantized)


@pytest.mark.parametrize("block, scale_type", [(128, mx.bfloat16), (32, mx.float32)])
def test_the_fp8_release_loads_in_place_and_can_be_packed(tmp_path, block, scale_type):
    theirs, dequantized = as_fp8(tmp_path, block, scale_type)
    logits = assert_stands_for(theirs, dequantized)
    assert np.array_equal(run(pack(theirs, tmp_path / "zstd", "zstd").output)[0], logits)
    smaller = run(pack(theirs, tmp_path / "q6", "q6").output)[0]
    assert 0 < np.median(np.abs(smaller - logits)) < 0.2 * logits.std()


def test_other_kinds_of_quantization_and_wrong_shapes_are_refused(tmp_path):
    theirs, _ = as_mlx(tmp_path)
    tensors = mx.load(str(theirs / "model.safetensors"))
    scales, biases = (f"language_model.lm_head.{part}" for part in ("scales", "biases"))
    with pytest.raises(CheckpointError, match="fit none of MLX's formats"):
        firewing.load(save(tmp_path / "cut", tensors | {scales: tensors[scales][1:]}))
    with pytest.raises(CheckpointError, match="lacks the tensor lm_head.biases"):
        firewing.load(save(tmp_path / "bare", {key: it for key, it in tensors.items() if key != biases}))
    edit_json(theirs / "config.json", lambda config: config["quantization"].update(mode="mxfp6"))
    with pytest.raises(CheckpointError, match="unsupported quantization 'mxfp6'"):
        firewing.load(theirs)


def test_microscaled_tensors_that_cannot_be_read_are_refused(tmp_path):
    tensors, stem = release("mlx/qwen35-small-nvfp4"), "language_model.model.layers.0.mlp.switch_mlp.up_proj"
    scales = tensors[f"{stem}.scales"]
    changes = {
        "global_scale": {f"{stem}.global_scale": mx.ones(5)},
        "up_proj.biases": {f"{stem}.biases": mx.ones(scales.shape)},
        "has dtype U8": {f"{stem}.scales": scales[..., :1]},
        "fit none of MLX's formats": {f"{stem}.scales": scales[..., :3]},
        "but config.json implies": {f"{stem}.scales": scales[1:]},
    }
    for number, (cause, change) in enumerate(changes.items()):
        with pytest.raises(CheckpointError, match=cause):
            firewing.load(save(tmp_path / str(number), tensors | change, "mlx/qwen35-small-nvfp4"))


def test_a_pack_rounds_mxfp8_and_keeps_nvfp4(tmp_path):
    theirs, _ = as_mlx(tmp_path, name="granite-small", prefix="model.", modes=["nvfp4", "mxfp8"])
    pack(theirs, packed := tmp_path / "pack", "q6")
    weight_map = WeightMap(read_catalog(packed))
    experts = [weight_map.places[path](0) for path in weight_map.expert_paths]
    assert {matrix.encoding.format for expert in experts for matrix in expert.stored} == {"nvfp4", "affine"}
    logits = run(theirs)[0]
    assert 0 < np.median(np.abs(run(packed)[0] - logits)) < 0.2 * logits.std()


@pytest.mark.parametrize("format", [None, "q4"])
def test_an_affine_table_that_was_made_from_fp8_keeps_its_scale(tmp_path, format):
    theirs, dequantized = release(), release()
    for key in [key for key in theirs if "shard_" in key]:
        codes, scales, biases = mx.quantize(theirs[key].astype(mx.float32) * 64, 32, 8)
        theirs |= {key: codes, key[:-6] + "scales": scales, key[:-6] + "biases": biases}
        dequantized[key] = mx.dequantize(codes, scales, biases, 32, 8) / 64
    scaled = save(tmp_path / "theirs", theirs | {f"{PREFIX}{TABLE}.weight_scale": mx.array([1 / 64], mx.bfloat16)})
    for key in [key for key in theirs if "shard_" in key and not key.endswith("weight")]:
        theirs[key] = theirs[key] / 64
    if format:
        folders = scaled, save(tmp_path / "folded", theirs)
        assert_stands_for(*(pack(folder, folder.with_suffix(".pack"), format).output for folder in folders))
    else:
        assert_stands_for(scaled, save(tmp_path / "decoded", dequantized))


ONE = mx.ones(1, mx.bfloat16)


@pytest.mark.parametrize(
    "name, stray",
    [
        ("granite-small", "model.layers.0.self_attn.q_proj.bias"),
        ("granite-small", "model.layers.0.block_sparse_moe.input_linear.bias"),
        ("granite-small", "mtp.fc_hidden.weight"),
        ("granite-small", "lm_head.bias"),
        ("qwen-small", f"{PREFIX}layers.9.mlp.gate.weight"),
        ("qwen-small", f"{PREFIX}{TABLE}.shard_0.weight_scale"),
        ("qwen-small", "lm_head.scales"),
        ("qwen-odd", "model.layers.0.mlp.experts.5.up_proj.weight"),
        ("qwen-odd", "model.layers.0.mlp.experts.2.up_proj.weight_scale_inv"),
        ("gemma-small", "model.encoder.language_model.layers.0.mlp.up_proj.weight"),
    ],
)
def test_a_tensor_that_has_no_use_is_refused_by_name(tmp_path, name, stray):
    with pytest.raises(CheckpointError, match=f"holds '{stray}', for which"):
        firewing.load(save(tmp_path / "model", release(name) | {stray: ONE}, name))


def test_drafters_and_the_tower_account_for_their_tensors_too(tmp_path):
    head = release() | release("qwen-small-drafters/mtp") | {"mtp.norm.weight": ONE}
    with firewing.load(save(tmp_path / "head", head)) as model:
        with pytest.raises(CheckpointError, match="holds 'mtp.norm.weight',"):
            model.generate(IDS, max_tokens=1, draft="mtp")
        name = "qwen-small-drafters/dflash"
        with pytest.raises(CheckpointError, match="holds 'd2t',"):
            model.generate(IDS, max_tokens=1, draft=save(tmp_path / "dflash", release(name) | {"d2t": ONE}, name))
    seeing = save(tmp_path / "tower", release("qwen-vision") | {"model.visual.cls_token": ONE}, "qwen-vision")
    with pytest.raises(CheckpointError, match="holds 'model.visual.cls_token',"):
        StreamedTower(WeightMap(read_catalog(seeing)))


def test_harmless_tensors_change_nothing(tmp_path):
    tensors = release(name := "granite-small")
    tensors |= {"lm_head.weight": tensors["model.embed_tokens.weight"], "model.rotary_emb.inv_freq": ONE}
    assert np.array_equal(run(save(tmp_path / "copy", tensors, name))[0], run(FIXTURES / name)[0])


def test_a_pack_with_a_stray_tensor_can_be_read_but_does_not_answer(tmp_path, monkeypatch):
    with monkeypatch.context() as unchecked:
        unchecked.setattr("firewing.loading.weight_map.stray_tensors", lambda *_: [])
        pack(save(tmp_path / "stray", release() | {"model.step": ONE}), old := tmp_path / "old", "zstd")
    assert pack(old, again := tmp_path / "again").mode == "exact" and "model.step" in read_manifest(again).tensors
    for command, *more in (["census"], ["lock", "--output", str(tmp_path / "lock")], ["verify"]):
        with pytest.raises(SystemExit) as end:
            main([command, str(old), *more])
        assert not end.value.code
    with pytest.raises(CheckpointError, match="holds 'model.step',"):
        firewing.load(old)


def with_opposite_head(name):
    """A tied model's tensors, and a head that negates its logits."""
    tensors = release(name)
    return tensors | {"lm_head.weight": -next(it for key, it in tensors.items() if key.endswith("embed_tokens.weight"))}


@pytest.mark.parametrize("name", ["granite-small", "qwen-long", "gemma4-small"])
def test_a_head_of_its_own_is_used_though_the_config_ties_it(tmp_path, monkeypatch, name):
    folder = save(tmp_path / "model", with_opposite_head(name), name)
    with monkeypatch.context() as tied:
        tied.setattr("firewing.loading.weight_map.network_for", lambda catalog: build_network(catalog.config))
        tied.setattr("firewing.loading.weight_map.stray_tensors", lambda *_: [])
        pack(folder, tmp_path / "packed-as-tied")
    for source in (folder, pack(folder, tmp_path / "pack").output, tmp_path / "packed-as-tied"):
        np.testing.assert_allclose(run(source)[0], -run(FIXTURES / name)[0], atol=1e-5)


def test_a_canvas_is_conditioned_on_the_embedding_and_not_on_the_head(tmp_path):
    results, guess = [], mx.softmax(mx.array(np.random.default_rng(0).normal(size=(4, 320)) * 5, mx.float32), axis=1)
    for folder in (FIXTURES / "gemma-small", save(tmp_path / "own", with_opposite_head("gemma-small"), "gemma-small")):
        with closing(Engine(WeightMap(read_catalog(folder)))) as engine:
            network, guess = engine.network, guess[:, : engine.network.vocab_size]
            results.append(np.array(network.logits(network.denoise(np.arange(4), network.new_state(), guess))))
    np.testing.assert_allclose(results[0], -results[1], atol=1e-5)


@pytest.mark.parametrize(
    "name, key, synonym",
    [
        ("granite-small", "hidden_act", "swish"),
        ("qwen35-small", "output_gate_type", "swish"),
        ("gemma4-small", "hidden_activation", "gelu_new"),
    ],
)
def test_an_activation_may_have_another_of_its_names(copy_of, name, key, synonym):
    config = (folder := copy_of(name)) / "config.json"
    edit_json(config, lambda it: it.get("text_config", it).update({key: synonym}))
    assert np.array_equal(run(folder)[0], run(FIXTURES / name)[0])
    edit_json(config, lambda it: it.get("text_config", it).update({key: "gelu"}))
    with pytest.raises(CheckpointError, match=key):
        firewing.load(folder)
