"""A reader's own quantizer: its figures, its errors, and what it leaves behind."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from conftest import FIXTURES

import firewing
from firewing.api.model import engine_of
from firewing.base.errors import BudgetError, FirewingError, RequestError
from firewing.lab import quantizers
from firewing.lab.quantizers import quantizer_frontier, score_quantizer
from firewing.ops.backend import using
from firewing.packing.packer import RECIPES, Recipe, pack
from firewing.research.evidence.records import published
from firewing.research.gates.fidelity import figures
from firewing.research.gates.responses import read_reference
from firewing.research.gates.scoring import score_reference
from firewing.research.quantization.target_bounds import target_speeds
from firewing.storage.formats.affine import group_for, quantize
from firewing.storage.formats.format import upcast

REFERENCE, IDS = FIXTURES / "reference-v1.jsonl.zst", list(range(250, 270))
KEYS = ("tokens", "regret", "error_mean", "error_p99", "divergence_mean", "top1", "identical_starts")


@pytest.fixture(scope="module")
def model():
    with firewing.load(FIXTURES / "granite-small") as loaded:
        yield loaded


def same(weights):
    return weights


def four_bits(weights):
    group = group_for(weights.shape[1])
    scale, bias = (upcast(part.ravel(), "bf16")[:, None] for part in quantize(weights, 4, group)[1:])
    return (np.rint((weights.reshape(-1, group) - bias) / scale) * scale + bias).reshape(weights.shape)


def agree(score, samples):
    return all(score.figures[key] == pytest.approx(figures(samples)[key], rel=1e-3, abs=1e-5) for key in KEYS)


def test_the_identity_gives_the_exact_figures(model):
    exact, score = score_reference(model, read_reference(REFERENCE)), score_quantizer(model, same, reference=REFERENCE)
    assert {key: score.figures[key] for key in KEYS} == {key: figures(exact)[key] for key in KEYS}
    assert (score.mode, score.figures["top1"], score.speed_bound) == ("modified", 1, None)


def test_the_mlx_backend_runs_the_changed_experts_too(model):
    with using("mlx"):
        errors = [
            score_quantizer(model, it, reference=REFERENCE, cases=1).figures["error_mean"] for it in (same, np.sign)
        ]
    assert errors[0] < 1e-3 and errors[1] > 0.05


def test_four_bits_agree_with_the_real_q4_experts(model, tmp_path, monkeypatch):
    score = score_quantizer(model, four_bits, 6.5, reference=str(REFERENCE), cases=2)
    monkeypatch.setitem(RECIPES, "q4", Recipe(RECIPES["q4"].experts))  # with exact dense weights
    with firewing.load(pack(FIXTURES / "granite-small", tmp_path, "q4").output, precision="float32") as packed:
        assert agree(score, score_reference(packed, read_reference(REFERENCE, 2)))
    assert score.figures["error_mean"] > 1e-3 and score.speed_bound == target_speeds()["q6 experts"]["bound"]
    assert "a bound at a borrowed hit rate" in str(score) and "modified mode" in str(score)


def test_each_matrix_is_changed_once_and_the_model_is_exact_afterwards():
    def ruin(weights):
        seen.append(weights.tobytes())
        weights *= -3  # in place
        return weights

    with firewing.load(FIXTURES / "qwen-trained") as model:
        engine_of(model).memory.slot_limit, store, seen = 3, engine_of(model).cache.store, []
        logits, reply = model.logits(IDS), model.generate("Count to ten.", max_tokens=8, temperature=0)
        score = score_quantizer(model, ruin, prompts="Count to ten.")
        assert len(seen) == len(set(seen)) == 3 * store.layers * store.experts
        assert score.verdicts["Divergence"] == "fail" and score.figures["cases"] == 1
        again = model.generate("Count to ten.", max_tokens=8, temperature=0)
        assert again.stats.cached_prompt_tokens and (again.token_ids, again.mode) == (reply.token_ids, "exact")
        assert np.array_equal(model.logits(IDS), logits)


@pytest.mark.parametrize(
    "quantizer, message",
    [
        (np.ravel, r"returned float32 \(\d+,\) for the gate matrix of expert \d+ in layer 0"),
        (lambda w: w.astype(np.int8), "not their codes"),
        (lambda w: None, "returned NoneType"),
        (lambda w: w * np.nan, "NaN or infinity"),
        (lambda w: np.full(w.shape, 1e300), "NaN or infinity"),
        (lambda w: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_quantizer_is_named_and_costs_nothing(model, quantizer, message):
    before = model.logits(IDS)
    with pytest.raises(RequestError, match=message):
        score_quantizer(model, quantizer, reference=REFERENCE, cases=1)
    assert np.array_equal(model.logits(IDS), before)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"bits": 0}, "bits"),
        ({"bits": "4"}, "bits"),
        ({"cases": 0}, "cases"),
        ({"prompts": []}, "prompts must"),
        ({"prompts": "Hello", "reference": REFERENCE}, "not both"),
        ({"reference": "absent.jsonl"}, "absent.jsonl"),
    ],
)
def test_bad_options_are_refused_before_any_matrix_is_changed(model, options, message):
    with pytest.raises(FirewingError, match=message):
        score_quantizer(model, lambda _: pytest.fail("too late"), **options)


def test_rounded_weights_are_no_reference():
    with firewing.load(FIXTURES / "packs/v1-q4") as model, pytest.raises(RequestError, match="rounded already"):
        score_quantizer(model, same)


def test_work_that_does_not_fit_is_refused(model, monkeypatch):
    monkeypatch.setattr("firewing.base.host.free_bytes", lambda _: 1000)
    with pytest.raises(FirewingError, match="disk space for the changed experts"):
        score_quantizer(model, same, reference=REFERENCE)
    monkeypatch.setattr(quantizers, "_WORKING_COPIES", 10**9)
    with pytest.raises(BudgetError, match="too small for a quantizer"):
        score_quantizer(model, same, reference=REFERENCE)


def test_a_point_says_whether_it_can_be_compared_with_ours(model):
    score, ours = score_quantizer(model, same, reference=REFERENCE, cases=1), published("fidelity of q4")
    with pytest.raises(RequestError, match="bits=B"):
        quantizer_frontier(score)
    granite = replace(score, model=ours.model["name"], figures={"cases": len(ours.samples)})
    alike = replace(granite, reference=f"reference {ours.settings['reference']['sha256'][:12]}")
    assert "another model: granite-small" in quantizers._legend(score) and "the same" in quantizers._legend(alike)
    assert all("other cases" in quantizers._legend(it) for it in (granite, replace(alike, figures={"cases": 3})))


def test_scoring_and_doctor_need_nothing_that_draws():
    code = "import sys, firewing.lab.quantizers, firewing.research.doctor, firewing.research.trial.run"
    code += "; assert not {'altair', 'IPython', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
