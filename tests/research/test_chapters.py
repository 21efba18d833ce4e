"""The chapters, and the findings on drafts, rerun with a reader's parameters."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from conftest import ROOT
from papermill.cli import papermill

from firewing import FirewingError
from firewing.research.evidence.records import published, recorded


def run_cells(command, out, until=None):
    """Run a papermill command's notebook in this process, up to the end of the cell that holds `until`."""
    _, notebook, _, *options = shlex.split(command[command.index("papermill ") :])
    papermill.main([notebook, str(out), "--prepare-only", *options], standalone_mode=False)
    cells = ["".join(cell["source"]) for cell in json.loads(out.read_text())["cells"] if cell["cell_type"] == "code"]
    values = {"In": cells}
    for cell in cells:
        exec(cell, values)
        if until and until in cell:
            break
    return values


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


SMALL = "-p model fixtures/granite-small"
REFUSED = [
    ("30_storage", "-p memory 800MB -p budgets '700MB 1.5GB'", "ignore budgets and memory. Add -p model"),
    ("30_storage", "-p repeats 3", "ignore repeats"),
    ("30_storage", f"{SMALL} -p experiments budgets -p memory 1GB", "ignore memory"),
    ("30_storage", f"{SMALL} -p experiments ablations -p budgets 1GB", "ignore budgets"),
    ("30_storage", f"{SMALL} -p experiments budget", "some of: budgets ablations"),
    ("30_storage", f"{SMALL} -p budgets '1GB lots'", "'lots' is not a size"),
    ("10_forward", "-p modle x", "no parameter modle"),
    ("40_diffusion", "-p seeds 1", "ignore seeds"),
    ("40_diffusion", "-p rerun false -p canvases 12", "ignore canvases"),
    ("40_diffusion", "-p rerun True -p step_limits '1 many'", "whole numbers"),
    ("40_diffusion", "-p rerun True -p prompts absent.jsonl", "absent.jsonl"),
]


@pytest.mark.parametrize(("name", "options", "message"), REFUSED)
def test_a_parameter_that_cannot_be_used_stops_the_first_cell(name, options, message, tmp_path):
    with pytest.raises(FirewingError, match=message):
        run_cells(f"papermill nbs/{name}.ipynb out {options}", tmp_path / "out.ipynb", until="Rerun(")


def test_a_storage_rerun_is_drawn_beside_ours_and_its_command_repeats_it(tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in (ROOT / "evidence").glob("*.json")}

    def work(record):
        return [(run["budget"], run["tokens"], run["output_sha256"]) for run in record.samples]

    before, out = files(), tmp_path / "out.ipynb"
    options = shlex.split(f"{SMALL} -p experiments budgets -p budgets '1GB, 700mb' -p repeats 1")
    command = [sys.executable, "-m", "papermill", "nbs/30_storage.ipynb", out, *options]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    ours, mine = recorded("streaming-budgets")
    assert files() == before and ours == published("streaming-budgets")
    assert [each[:2] for each in work(mine)] == [(700_000_000, 48), (1_000_000_000, 48)]

    outputs = [output for cell in json.loads(out.read_text())["cells"] for output in cell.get("outputs", [])]
    tables = ["".join(output.get("data", {}).get("text/markdown", "")) for output in outputs]
    for record in (ours, mine):
        (shown,) = [text for text in tables if text.startswith("| budget") and record.caption in text]
        assert ("tokens/s" in shown) == (record is mine)

    run_cells(mine.command, out, until="rerun.save(")
    (again,) = [record for record in recorded("streaming-budgets") if record not in (ours, mine)]
    assert (work(again), again.command) == (work(mine), mine.command)
