"""The trial's comparison of 8-bit dense weights with 6-bit ones."""

import re
from dataclasses import replace

from conftest import FIXTURES

from firewing.checkpoint.manifest import read_manifest
from firewing.research.trial import run
from firewing.research.trial.bundle import read_bundle
from firewing.research.trial.run import REHEARSAL, Setup, run_trial


def test_both_widths_are_timed_and_scored_on_one_copy_of_the_experts(copy_of, tmp_path, monkeypatch):
    monkeypatch.setenv("FIREWING_CACHE", str(tmp_path / "state"))
    monkeypatch.setattr(run, "COLD_RUNS", 1)
    skip, reference = ("check", "sustained", "capability", "wiring"), FIXTURES / "reference-v1.jsonl.zst"
    setup = Setup(copy_of("granite-small"), tmp_path / "trial", REHEARSAL, 10**9, "q8", reference=reference, skip=skip)
    line = list(run_trial(setup))[-1]["outcome"]
    assert re.fullmatch(r"8 bits: .*tokens/s.*top-1.*6 bits: .*tokens/s.*top-1.*Divergence .*", line)
    wide, narrow = map(float, re.search(r"Divergence (\S+) and (\S+),", line).groups())
    low, high = map(float, re.search(r"a change of (\S+) to (\S+) ", line).groups())
    assert wide < narrow and 0 < low <= high

    packs = [setup.folder / name for name in ("granite-small-q8", "granite-small-q8-dense6")]
    assert [read_manifest(it).dense_bits for it in packs] == [8, 6]
    assert (packs[0] / "pack-00002.safetensors").samefile(packs[1] / "pack-00002.safetensors")
    bundle = read_bundle(setup.folder / "bundle.zip")
    assert {it.model["name"] for it in bundle.judged} == {packs[0].name}
    others = {it.experiment for it in bundle.records.values() if it.model["name"] == packs[1].name}
    assert others == {"bench (decode)", "score (trial)"}

    monkeypatch.setattr(run, "run_job", None)  # a finished trial runs nothing again
    assert list(run_trial(setup))[-1]["outcome"] == line
    exact = replace(setup, format="none", skip=(*skip, "decode", "score"))
    assert list(run_trial(exact))[-1]["outcome"].startswith("not run")
