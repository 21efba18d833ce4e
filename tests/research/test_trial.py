"""Whole trials on tiny models: their steps, stops, bundles and reproductions."""

import json
import shlex
import shutil
import zipfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from conftest import FIXTURES, edit_json, firewing_json, run_firewing
from tiny_drafters import with_mtp_head

import firewing
from firewing.api.unloaded import UnloadedModel
from firewing.base.errors import FirewingError
from firewing.base.files import settings
from firewing.cli.evidence import score
from firewing.cli.trial import cases
from firewing.ops.backend import can_wire
from firewing.research.evidence.records import EvidenceError, all_evidence
from firewing.research.gates.fidelity import figures
from firewing.research.gates.verdicts import gate_table
from firewing.research.timing.runs import Outcome, run_fresh
from firewing.research.trial import probes, run
from firewing.research.trial.bundle import read_bundle
from firewing.research.trial.probes import PUBLISHED, anchor_samples
from firewing.research.trial.run import REHEARSAL, STEPS, Setup, Sizes, run_trial

BUNDLE, FROZEN = FIXTURES / "bundle-v1.zip", FIXTURES / "reference-v1.jsonl.zst"
MEASURED = ("check", "anchors", "decode", "sustained", "first-token", "score", "capability", "wiring")
SEEING = FIXTURES / "qwen-vision"


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("FIREWING_CACHE", str(tmp_path / "state"))


@pytest.fixture
def setup(copy_of, tmp_path):
    return Setup(copy_of("granite-small"), tmp_path / "trial", REHEARSAL, 10**9, skip=MEASURED)


def only(setup, *wanted, **changes):
    return replace(setup, skip=tuple(step for step in MEASURED if step not in wanted), **changes)


def outcomes(setup, *progress):
    return {row["step"]: row["outcome"] for row in run_trial(setup, *progress)}


with_torch = pytest.mark.skipif(not find_spec("torch"), reason="the check needs torch")


@pytest.mark.parametrize("skipping", [["--skip", "check"], pytest.param([], marks=with_torch)], ids=["no check", "all"])
@pytest.mark.slow
def test_from_the_evaluation_set_to_an_audited_bundle(tmp_path, skipping):
    cases(requests := tmp_path / "requests.jsonl", most=1, slice=["text", "images", "video", "mixed"], context=32)
    score(reference := tmp_path / "reference.jsonl.zst", model=str(SEEING), record=requests)
    command = ["trial", SEEING, tmp_path / "trial", "--memory", "1.5GB", "--rehearse", "--reference", reference]
    report = firewing_json(*command, *skipping, "--packs", tmp_path / "my packs", "--revision", "abc", "--save")
    (saved,) = {record.command for record in all_evidence(Path(report.pop("evidence"))).values()}
    paths = {Path(word).absolute() for word in shlex.split(saved)}
    assert {SEEING, tmp_path / "trial", reference, tmp_path / "my packs"} <= paths and "--revision abc" in saved
    assert [row["step"] for row in report["steps"]] == list(STEPS) and not report["failures"]
    assert len(report["gates"]) == 15 and {row["status"] for row in report["gates"]} == {"not proven"}

    bundle = read_bundle(tmp_path / "trial/bundle.zip")
    records = {record.experiment: record for record in bundle.judged}
    assert [it["start"] for it in records["bench (decode)"].samples] == ["cold"] * 3 + ["warm"]
    assert records["bench (mixed)"].samples[0]["prompt_tokens"] > records["bench (video)"].samples[0]["prompt_tokens"]
    scored = records["score (trial)"].samples
    assert {case["slice"] for case in scored} == {"text", "images", "video", "mixed"}
    assert all(case["same_prompt"] and max(map(abs, case["regret"])) < 1e-4 for case in scored)
    assert [case["greedy"] for case in scored] == [True] + [False] * 4
    assert {row["capability"] for row in records["capability"].samples if "refusal" in row} <= {"tools"}
    assert not any(str(tmp_path) in json.dumps(vars(record)) for record in bundle.records.values())

    assert "packs" not in bundle.trial.command and str(FIXTURES) not in bundle.trial.command

    shutil.copy(report.pop("bundle"), tmp_path / "sent.zip")
    shutil.rmtree(tmp_path / "trial")
    assert firewing_json("audit", tmp_path / "sent.zip") == report


def test_each_wiring_is_timed_in_turn_where_memory_can_be_wired(setup, monkeypatch):
    def run_job(job, on_sample):
        speed = {"dense": 3, "0": 2, "1": 4}[job.env["FIREWING_WIRED"]]
        on_sample(real | {"decode_tokens_per_second": speed})
        return Outcome()

    assert outcomes(only(setup, "wiring"))["wiring"].startswith("not run") or can_wire()
    real = run_fresh(setup.source, None, 4, max_tokens=2)
    monkeypatch.setattr(run, "can_wire", lambda: True)
    monkeypatch.setattr(run, "run_job", run_job)
    found = outcomes(only(setup, "wiring", budget=2 * 10**9))["wiring"]
    assert found == "FIREWING_WIRED=dense at 3, FIREWING_WIRED=0 at 2, FIREWING_WIRED=1 at 4 tokens/s"


def test_a_stopped_scoring_resumes_and_a_finished_trial_runs_nothing(setup, monkeypatch):
    def interrupt(step, done, _):
        if step == "score (trial)" and done == 2:
            raise KeyboardInterrupt

    setup, started, run_job = only(setup, "score", reference=FROZEN), [], run.run_job
    with pytest.raises(KeyboardInterrupt):
        outcomes(setup, interrupt)
    assert not (setup.folder / "bundle.zip").exists()
    monkeypatch.setattr(run, "run_job", lambda job, **options: started.append(job) or run_job(job, **options))
    assert outcomes(setup)["score"].startswith("48 tokens")
    told = []
    assert "unchanged" in outcomes(setup, lambda step, *_: told.append(step))["verify"] and not told
    assert [job.options["done"] for job in started] == [2]
    outcomes(replace(setup, budget=2 * 10**9))
    assert started[-1].options["done"] == 0  # samples of two budgets never share a record
    read_bundle(setup.folder / "bundle.zip")


def test_a_compact_pack_is_made_and_scored_beside_the_floor(setup):
    found = outcomes(only(setup, "score", reference=FROZEN, format="compact"))
    assert "granite-small-compact" in found["pack"] and found["score"].startswith("48 tokens")
    (record,) = (it for it in read_bundle(setup.folder / "bundle.zip").judged if it.experiment == "score (trial)")
    assert record.mode == "modified" and figures(record.samples)["divergence_mean"] > 1e-6
    assert 0.9 < firewing_json("audit", setup.folder / "bundle.zip")["floor"]["top1"] < 1


def test_a_breach_stops_the_trial_and_stays_in_the_bundle(setup, monkeypatch):
    readings = {"peak_memory_bytes": 14 * 2**30, "least_free_memory": 0.5, "swap_growth_bytes": 0}
    monkeypatch.setattr(run, "run_job", lambda *_, **__: Outcome(failure="Host safety: too big.", breach=readings))
    with pytest.raises(FirewingError, match="too big.*stopped at capability"):
        outcomes(only(setup, "capability"))
    outcomes(setup)
    rows = gate_table(read_bundle(setup.folder / "bundle.zip").judged)["gates"]
    assert "the footprint reached" in next(row["measured"] for row in rows if row["gate"] == "Host safety")


def test_a_changed_byte_stops_the_next_attempt(setup):
    outcomes(setup)
    with open(setup.source / "model.safetensors", "r+b") as file:
        file.seek(-9, 2)
        file.write(b"\x01\x02\x03")
    with pytest.raises(FirewingError, match="model.safetensors has the SHA-256"):
        outcomes(setup)


def test_a_model_that_only_claims_the_revision_fails_the_anchors(setup):
    setup = only(setup, "anchors", revision=settings()["target"]["revision"])
    with pytest.raises(FirewingError, match="For the ids of 'Firewing' Firewing has"):
        outcomes(setup)
    assert "another model" not in outcomes(only(setup, "sustained"))["verify"]
    pack = json.loads((setup.folder / "granite-small-lossless/source.lock.json").read_text())
    assert pack["revision"] == setup.revision


def test_the_draft_anchor_reads_the_heads_first_two_windows(tmp_path):
    folder, seen = with_mtp_head(tmp_path / "qwen"), []
    with firewing.load(folder) as model:
        options = dict(draft="mtp", draft_tokens=3, mtp_norm="whole", observer=seen.append)
        greedy = model.generate([5, 6], max_tokens=12, temperature=0, ignore_eos=True, **options).token_ids
    windows = [window.tokens for window in seen if len(window.tokens) == 4][:2]
    own = replace(PUBLISHED, texts={}, chat=None, prompt=[5, 6], greedy=greedy[:5], windows=windows)
    found = {row["anchor"]: row["agrees"] for row in anchor_samples(UnloadedModel(folder), None, own)}
    assert found == {"greedy tokens": True, "routes": False, "drafts": True} and windows[0][0] == greedy[0]


def test_only_the_smoke_run_is_scaled_with_yarn(copy_of, monkeypatch):
    folder = copy_of("qwen-small")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(max_position_embeddings=256))
    monkeypatch.setattr(probes, "CONTEXTS", {"256K context": 600, "1M context": 1000})
    long, smoke = probes.probe_samples(UnloadedModel(folder), None, list(probes.CONTEXTS))
    assert not long["passed"] and "too long" in long["refusal"]
    assert smoke["passed"] and smoke["yarn_factor"] == 4 and smoke["prompt_tokens"] > 900


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": "none"}, "has the format lossless"),
        ({"sizes": Sizes()}, "has the sizes"),
        ({}, "other weights"),
    ],
)
def test_a_reproduction_must_be_the_same_trial(setup, change, message):
    source = setup.source if change else FIXTURES / "qwen-small"
    with pytest.raises(FirewingError, match=message):
        outcomes(replace(setup, source=source, reproduces=read_bundle(BUNDLE), **change))


def test_a_reproduction_without_runs_disagrees_and_ones_own_is_refused(setup):
    outcomes(replace(setup, reproduces=read_bundle(BUNDLE)))
    (record,) = (it for it in all_evidence(setup.folder / "evidence").values() if it.experiment == "reproduction")
    assert record.samples[0]["agrees"] is False and "median speed" in record.samples[0]["differences"]
    with pytest.raises(FirewingError, match="this trial's own"):
        outcomes(replace(setup, reproduces=read_bundle(setup.folder / "bundle.zip")))


def drop_a_record(folder):
    def drop(index):
        (folder / f"{index['records'].pop('check on granite-small')}.json").unlink()

    edit_json(folder / "index.json", drop)


def append_to(pattern):
    return lambda folder: (path := min(folder.glob(pattern))).write_bytes(path.read_bytes() + b" ")


TAMPERING = {
    "has been altered or renamed: its SHA-256": append_to("[0-9a-f]*.json"),
    "reference .* has been altered": append_to("*.zst"),
    "lists exactly its records": drop_a_record,
    "has been edited": lambda folder: edit_json(min(folder.glob("*.lock")), lambda lock: lock.update(revision="x")),
    "Cannot read .*lock": lambda folder: max(folder.glob("*.lock")).unlink(),
}


@pytest.mark.parametrize("message", TAMPERING)
def test_a_tampered_bundle_is_refused(tmp_path, message):
    zipfile.ZipFile(BUNDLE).extractall(folder := tmp_path / "again/bundle")
    (folder / ".DS_Store").write_text("")
    assert read_bundle(folder).sha256 == read_bundle(BUNDLE).sha256
    TAMPERING[message](folder)
    shutil.make_archive(tmp_path / "again", "zip", folder.parent)
    with pytest.raises(EvidenceError, match=message):
        read_bundle(tmp_path / "again.zip")


def test_a_cut_bundle_and_a_folder_in_use_get_a_message(setup, tmp_path):
    (cut := tmp_path / "cut.zip").write_bytes(BUNDLE.read_bytes()[:5000])
    result = run_firewing("audit", cut)
    assert result.returncode == 1 and "not a zip file" in result.stderr and "Traceback" not in result.stderr
    for folder, message in ((tmp_path, "holds no trial"), (setup.source / "trial", "inside the checkpoint")):
        with pytest.raises(FirewingError, match=message):
            outcomes(replace(setup, folder=folder))
    next(running := run_trial(setup))
    with pytest.raises(FirewingError, match="Another trial is running"):
        outcomes(setup)
    running.close()
