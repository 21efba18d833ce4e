"""The GGUF files of `fixtures/gguf`. `fixtures/tiny_ggufs.ipynb` makes them from these recipes."""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from tiny_families import GEMMA4, GPT_OSS, QWEN3, QWEN35
from tiny_models import GRANITE_SMALL, QWEN_SMALL

from firewing.base.files import project_root
from firewing.engine.engine import Engine
from firewing.loading.weight_map import WeightMap
from firewing.storage.cache import ExpertCache
from firewing.storage.reader import Reader


class Recipe(NamedTuple):
    """A tiny model, and what llama.cpp is told to make of it."""

    config: dict[str, Any]
    pre_tokenizer: str
    kind: str  # for llama-quantize
    types: str = ""  # its exceptions
    options: str = ""  # for the converter
    calibrated: bool = False  # with an importance matrix, which the smallest types need


_GRANITE = GRANITE_SMALL | dict(hidden_size=256, num_hidden_layers=2, num_attention_heads=8, num_local_experts=4)
_EACH_TYPE = "0.ffn_gate_exps=q4_k 0.ffn_up_exps=q5_k 0.ffn_down_exps=q5_0 0.attn_q=iq4_xs 0.attn_k=q6_k 0.attn_v=f16"
_EACH_TYPE += " 1.ffn_gate_exps=mxfp4 1.ffn_up_exps=q6_k 1.ffn_down_exps=q5_1 1.attn_k=q8_0 1.attn_v=bf16"
_EACH_TYPE += " 0.attn_output=q4_0 1.attn_output=iq4_nl"
_FEW_BITS = "0.ffn_gate_exps=iq2_xs 0.ffn_up_exps=iq3_s 0.attn_q=iq2_xxs 0.attn_k=iq3_xxs 0.attn_v=q3_k"
_FEW_BITS += " 1.ffn_gate_exps=iq1_s 1.ffn_up_exps=iq1_m 1.attn_q=iq2_s token_embd=iq3_s ffn_down_exps=q4_1"
_QWEN = QWEN_SMALL | dict(
    num_hidden_layers=2, full_attention_interval=2, ple_layer_ids=[1], num_experts=4, hc_lowrank=32
)
_QWEN35 = QWEN35 | dict(linear_num_value_heads=8, mtp_num_hidden_layers=1)
_ROTATION = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.375}
_ROTATIONS = {"full_attention": _ROTATION, "sliding_attention": {"rope_type": "default", "rope_theta": 2e4}}
_VISION = dict(depth=1, hidden_size=16, num_heads=2, intermediate_size=16, out_hidden_size=64)
_WITH_VISION = dict(model_type="qwen3_5_moe", text_config=_QWEN35, vision_config=_VISION)
_MERGED_IN_PARTS = "--fuse-qkv --split-max-tensors 12 --no-tensor-first-split"
RECIPES = {
    "granite": Recipe(_GRANITE, "refact", "Q4_K_M", _EACH_TYPE),
    "granite-few-bits": Recipe(_GRANITE, "refact", "Q2_K", _FEW_BITS, calibrated=True),
    "qwen": Recipe(_QWEN, "qwen35", "Q4_K_M", "per_layer_token_embd=iq4_nl"),
    "qwen3": Recipe(QWEN3, "qwen2", "Q4_K_M", options=_MERGED_IN_PARTS),
    "qwen35": Recipe(_WITH_VISION, "qwen35", "Q4_K_M", options="--fuse-gate-up-exps"),
    "gemma4": Recipe(GEMMA4 | dict(rope_parameters=_ROTATIONS, vocab_size=259), "qwen2", "Q4_K_M"),
    "gpt-oss": Recipe(GPT_OSS, "gpt-4o", "MXFP4_MOE"),
}


def fixture_file(name: str, folder: Path | None = None) -> Path:
    """The GGUF file of a recipe, or the first of its parts."""
    folder = folder or project_root() / "fixtures/gguf"
    return min(folder.glob(f"{name}-00001-of-*.gguf"), default=folder / f"{name}.gguf")


def head_logits(model: WeightMap, ids: list[int]) -> np.ndarray:
    """What a model's MTP head predicts after `ids`."""
    assert (kind := model.layout.family.head)
    with closing(Engine(model)) as engine, closing(Reader()) as reader:
        target, network = engine.network, cast(Any, kind.network(engine.network))
        cache = ExpertCache((head := WeightMap(model.catalog, network, model.norms)).expert_store(), reader)
        cache.resize(cache.store.experts)
        head.fill(network, cache)
        streams = network.mtp.taken(target, target.forward(ids[:7], target.new_state()).streams)
        before = network.mtp.read(target, network.mtp.new_state(), streams, ids[1:8], "stream")
        return np.array(network.mtp.predict(target, before)[1])
