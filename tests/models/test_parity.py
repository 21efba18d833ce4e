"""The models against transformers: by committed golden outputs, and afresh where torch is installed."""

import json

import mlx.core as mx
import numpy as np
import pytest
from conftest import FIXTURES, SMALL_MODELS

import firewing
from firewing.chat.template import read_template
from firewing.models.qwen.config import qwen_config
from firewing.models.qwen.ngram import head_sizes, ngram_rows, recent_tokens
from firewing.ops.backend import cpu_kernels, forms, using
from firewing.ops.matrix import Matrix

TOLERANCE = 2e-3


@pytest.fixture(params=forms())
def form(request, monkeypatch):
    """Each form in turn. The MLX form is given float32 weights, since it rounds activations to their type."""
    if request.param == "mlx":
        stored = Matrix.values
        monkeypatch.setattr(Matrix, "values", lambda matrix, *rows: stored(matrix, *rows).astype(mx.float32))
    with using(request.param):
        yield request.param


def logits_in_steps(model, ids, steps):
    network = model._engine.network
    state, rows = network.new_state(), []
    for part in np.split(np.array(ids), steps):
        rows.append(np.array(network.logits(model._engine.step(part.tolist(), state).streams)))
    return np.concatenate(rows)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_checkpoints(name, form):
    golden = np.load(FIXTURES / name / "golden.npz")
    with firewing.load(FIXTURES / name) as model:
        assert np.abs(model.logits(golden["ids"]) - golden["logits"]).max() < TOLERANCE
        reply = model.generate(golden["ids"], max_tokens=16, temperature=0, ignore_eos=True)
    assert reply.token_ids == golden["greedy"].tolist()


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_decoding_equals_prefill(name, form):
    ids = np.load(FIXTURES / name / "golden.npz")["ids"][:70]
    with firewing.load(FIXTURES / name) as model:
        whole = model.logits(ids)
        for steps in (70, [1, 3, 6, 31, 32, 41]):
            assert np.abs(logits_in_steps(model, ids, steps) - whole).max() <= (0 if cpu_kernels() else 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_fresh_shapes_far_past_the_indexer_budget(seed, tmp_path):
    pytest.importorskip("transformers")
    from firewing.research.miniatures.checkpoints import END_OF_TEXT, QWEN_ODD, perturbed_model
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


def test_granite(granite, form):
    """The slower forms take fewer positions, which causality makes a fair part of the same comparison."""
    golden = np.load(FIXTURES / "granite-logits.npz")
    count = len(golden["ids"]) if form == forms()[0] else 3 if form == "mlx" else 12
    with firewing.load(granite) as model:
        logits = model.logits(golden["ids"][:count])
        assert np.abs(logits[:, ::97] - golden["logits"][:count]).max() < TOLERANCE
        assert np.array_equal(logits.argmax(1), golden["best"][:count])
        if form == forms()[0] != "mlx":
            assert np.array_equal(logits_in_steps(model, golden["ids"][:6], 6), logits[:6])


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
    text = read_template(qwen_files).render([{"role": "user", "content": "Hello"}], enable_thinking=False)
    assert text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
