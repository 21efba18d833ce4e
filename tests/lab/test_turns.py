"""An experiment on a model never shows in another thread's answer."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from conftest import FIXTURES

import firewing
from firewing import lab

EXPERIMENTS = {
    "quantizer": lambda model, step: lab.score_quantizer(model, lambda w: -3 * w, prompts="Hi", progress=step),
    "trace": lambda model, step: lab.record_trace(model, "Hello there"),
}


@pytest.mark.parametrize("name, step_name", [("quantizer", "Scoring"), ("trace", "Recording routes")])
def test_another_thread_waits_for_the_experiment(name, step_name):
    answers = []

    def answer():
        return model.generate("Hello", max_tokens=8, temperature=0, reuse_prefix=False).token_ids

    def step(what, *_):
        if what == step_name and not answers:
            answers.append(other.submit(answer))
            assert not wait(answers, timeout=0.5).done

    with ThreadPoolExecutor(1) as other, firewing.load(FIXTURES / "granite-small", progress=step) as model:
        alone = answer()
        EXPERIMENTS[name](model, step)
        assert answers[0].result() == alone
