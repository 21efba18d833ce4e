"""Parity beyond the tiny models: fresh shapes, real prompts, and what is published of the target."""

import json

import numpy as np
import pytest

import firewing
from firewing.chat.template import read_template
from firewing.models.qwen4_exp.model import head_sizes, ngram_rows, qwen_config, recent_tokens

TOLERANCE = 2e-3


@pytest.mark.parametrize("seed", range(3))
def test_fresh_shapes_far_past_the_indexer_budget(seed, tmp_path):
    pytest.importorskip("transformers")
    from tiny_models import END_OF_TEXT, QWEN_ODD, perturbed_model

    from firewing.research.parity.reference import reference_logits, reference_model

    random = np.random.default_rng(seed)
    sizes = ["hidden_size", "hc_lowrank", "moe_intermediate_size", "linear_key_head_dim", "linear_value_head_dim"]
    settings = QWEN_ODD | {name: int(random.integers(9, 80)) for name in sizes}
    settings |= dict(
        indexer_compress_ratio=2**seed, indexer_budget=24, ngram_size=2 + 2 * (seed > 0), hc_count=2 + seed
    )
    perturbed_model(settings, seed).save_pretrained(tmp_path)
    ids = random.integers(0, 320, 600)
    ids[[0, 127, 128, 400]] = END_OF_TEXT
    with firewing.load(tmp_path) as model:
        assert np.abs(model.logits(ids) - reference_logits(reference_model(tmp_path), ids)).max() < TOLERANCE


def test_granite_prompts_are_those_of_transformers(granite):
    transformers = pytest.importorskip("transformers")
    from firewing.chat.prompts import Prompter

    messages = [{"role": "user", "content": " naïve\r\n{{ 專家 }} 👋"}]
    expected = transformers.AutoTokenizer.from_pretrained(granite).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert Prompter(granite, 49155).ids(messages) == expected["input_ids"]


def test_the_published_ngram_addresses(qwen_files):
    if not (path := qwen_files / "ngram_addresses.json").exists():
        pytest.skip(f"{path} is missing")
    published, config = json.loads(path.read_text()), qwen_config(json.loads((qwen_files / "config.json").read_text()))
    sizes = np.array(head_sizes(config, 0))
    assert sizes.tolist() == published["ngram_heads_vocab_sizes"]
    checked = 0
    for case in published["cases"]:
        recent = recent_tokens(np.array(case["input_ids"]), case["previous_context"], 3, config.boundary_token)
        rows = ngram_rows(recent, np.array(published["layer_multipliers"]), sizes, sizes.cumsum() - sizes)
        assert rows.tolist() == case["global_rows"]
        checked += rows.size
    assert checked == 224


def test_the_targets_own_template(qwen_files):
    text = read_template(qwen_files)[0].render([{"role": "user", "content": "Hello"}], enable_thinking=False)
    assert text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
