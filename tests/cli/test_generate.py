"""Sampling, streamed text and the `generate` command."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from conftest import FIXTURES, ROOT, edit_json, firewing_json, run_firewing
from hypothesis import given
from hypothesis import strategies as st

import firewing
from firewing.base.host import format_size, parse_size
from firewing.chat.prompts import read_ids
from firewing.chat.tokenizer import StopStrings, TextStream, read_tokenizer
from firewing.engine.sampling import Sampling, distribution, penalized

SMALL = FIXTURES / "qwen-small"


@pytest.fixture(scope="module")
def model():
    with firewing.load(SMALL) as loaded:
        yield loaded


@pytest.mark.parametrize("seed", range(5))
def test_sampling_filters_agree_with_transformers(seed):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    logits, seen = np.random.default_rng(seed).standard_normal(300) * 2, list(range(0, 300, 7))
    options = Sampling(temperature=0.7 + seed, top_k=60, top_p=0.9, min_p=0.05, repetition_penalty=1.3)
    steps = [transformers.RepetitionPenaltyLogitsProcessor(1.3), transformers.TemperatureLogitsWarper(0.7 + seed)]
    steps += [
        transformers.TopKLogitsWarper(60),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.05),
    ]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor([seen]), torch.tensor(logits[None])).softmax(1)[0]
    np.testing.assert_allclose(distribution(penalized(logits, options, seen, []), options), expected, atol=1e-12)


def test_sampling_defaults_are_the_checkpoints(model):
    def tokens(**options):
        return model.generate("Hello", max_tokens=24, ignore_eos=True, **options).token_ids

    assert tokens(seed=3) == tokens(seed=3, temperature=1, top_k=20, top_p=0.95) != tokens(seed=3, top_k=0)
    assert tokens(seed=3) != tokens(seed=4)
    assert tokens(temperature=0) == tokens(top_k=1) == tokens(top_p=0) == tokens(min_p=1)
    assert len(set(tokens(temperature=0, presence_penalty=100))) == 24


def test_stop_tokens_come_from_the_generation_config(model, copy_of):
    tokens = model.generate("Hello", max_tokens=6, temperature=0).token_ids
    folder = copy_of("qwen-small")
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=[999, tokens[3]]))
    with firewing.load(folder) as stopping:
        reply = stopping.generate("Hello", max_tokens=6, temperature=0)
        assert (reply.token_ids, reply.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")
        assert stopping.generate("Hello", max_tokens=6, temperature=0, ignore_eos=True).token_ids == tokens


def test_pieces_add_up_to_the_reply_and_a_stream_may_be_abandoned(model):
    options = dict(max_tokens=40, seed=5, ignore_eos=True)
    next(model.stream("Something else", **options))
    pieces, reply = list(model.stream("Hello", **options)), model.generate("Hello", **options)
    assert "".join(piece.text for piece in pieces) == reply.text == read_tokenizer(SMALL).decode(reply.token_ids)
    assert [token for piece in pieces for token in piece.token_ids] == reply.token_ids
    stop = next(letter for letter in reply.text[3:] if letter.isalnum())
    assert model.generate("Hello", stop=stop, **options).text == reply.text.partition(stop)[0]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_streamed_text_never_splits_a_character(text):
    tokenizer = read_tokenizer(SMALL)
    stream = TextStream(tokenizer)
    assert [piece for token in tokenizer.encode(text) if (piece := stream.add(token))] == list(text)


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_string_is_found_across_pieces(pieces, stop):
    stops = StopStrings([stop])
    passed = "".join(stops.add(piece) for piece in pieces if not stops.found) + stops.held
    assert passed == "".join(pieces).partition(stop)[0]


@given(st.integers(1, 10**14))
def test_a_size_rounded_up_reads_back_as_enough(size):
    assert size <= parse_size(format_size(size, round_up=True)) <= size * 1.011


@pytest.mark.parametrize("text", ["[5, 6,7]", "5 6 7", "\ufeff5,\r\n6,\r\n\r\n7\r\n", " [\n 5,\n 6,\n 7\n]\n"])
def test_id_files(text, tmp_path):
    (tmp_path / "ids").write_text(text, newline="")
    assert read_ids(tmp_path / "ids") == [5, 6, 7]


def test_the_command_prints_the_answer_and_one_closing_line(model):
    result = run_firewing("generate", "Hello", "--model", SMALL, "--max-tokens", 5, "--seed", 1, "--memory", "1 gb")
    assert result.stdout == model.generate("Hello", max_tokens=5, seed=1).text.replace("\r", "\n") + "\n"
    assert len(result.stderr.splitlines()) == 1
    assert all(words in result.stderr for words in ("tokens/s", "hit rate", "peak memory", "exact mode"))


def test_json_has_the_fields_of_a_reply(tmp_path):
    (tmp_path / "ids").write_text("[1, 2, 3]")
    given = "--ids", tmp_path / "ids", "--model", FIXTURES / "qwen-odd", "--max-tokens", 3, "--seed", 1
    reply = firewing_json("generate", *given)
    assert reply["prompt_ids"] == [1, 2, 3] and reply["mode"] == "exact" and len(reply["token_ids"]) == 3
    assert {"text", "reasoning", "tool_calls", "finish_reason"} <= set(reply)
    assert reply["stats"]["peak_memory_bytes"] > 0 and reply["stats"]["decode_tokens_per_second"] > 0


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["", "--model", SMALL], "prompt is empty"),
        (["Hello", "--model", "/no/such/folder"], "neither a folder nor a Hub id"),
        (["Hello", "--model", "nobody/nothing"], "could not be downloaded"),
        (["Hello", "--model", SMALL, "--memory", "10MB"], "needs at least"),
        (["--ids", "/no/such/file", "--model", SMALL], "Cannot read /no/such/file"),
    ],
)
def test_an_error_is_one_line(arguments, message):
    result = run_firewing("generate", *arguments, "--json", env={"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_ctrl_c_stops_cleanly():
    script = "import signal; signal.signal(2, signal.default_int_handler); from firewing.cli.main import main; main()"
    command = [sys.executable, "-c", script, "generate", "Hello", "--model", SMALL, "--ignore-eos"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.read(process.stdout.fileno(), 1)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and b"Traceback" not in errors


def test_the_main_job_imports_nothing_heavy():
    script = "import sys, firewing.cli.generate, firewing.cli.main; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "firewing" in modules and not {"torch", "transformers", "nbdev", "altair", "scipy"} & set(modules)


@pytest.mark.parametrize("command, module", [("plan", "research.doctor"), ("evaluate", "lab"), ("pack", "planning")])
def test_a_command_does_not_hold_what_only_its_neighbour_needs(command, module):
    script = f"import sys; from firewing.cli.main import build_app; build_app([{command!r}]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "firewing" in modules and f"firewing.{module}" not in modules


def test_a_terminal_without_a_character_gets_it_spelled_out():
    runs = [FIXTURES / f"runs/v1-{name}.json" for name in ("narrow", "wide")]
    done = run_firewing("compare", *runs, "--vary", "canvas", env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "canvas 12 \\u2192 32" in done.stdout
