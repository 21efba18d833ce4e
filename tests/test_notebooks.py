"""Every notebook runs offline on the committed fixtures."""

import json
import multiprocessing
import os
import subprocess
import sys

import pytest
from conftest import MAKERS, NOTEBOOKS, ROOT

NAMES = ["00_lock", "10_forward", "20_speculative", "30_storage", "40_diffusion"]
CHAPTERS = [ROOT / f"nbs/{name}.ipynb" for name in NAMES]
OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}


def name_of(path):
    return path.relative_to(ROOT).with_suffix("").as_posix().removeprefix("nbs/")


FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["firewing.api.model", "firewing.research.evidence.charts", "fastcore.test"])
RUN = """
import os, runpy
os.environ.clear(), os.environ.update(environment), os.chdir(folder), os.dup2(os.open(errors, os.O_WRONLY), 2)
runpy.run_path(script, run_name="__main__")
"""


@pytest.mark.parametrize("path", [path for path in NOTEBOOKS + MAKERS if path not in CHAPTERS], ids=name_of)
def test_notebook(path, tmp_path):
    """Run as a script in a forked process, which spares each of many notebooks a kernel and the common imports."""
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    (script := tmp_path / "cells.py").write_text("\n\n".join(cells))
    (errors := tmp_path / "errors").touch()
    given = dict(script=str(script), errors=errors, folder=path.parent, environment=os.environ | OFFLINE)
    (process := FORKS.Process(target=exec, args=(RUN, given))).start()
    process.join()
    assert process.exitcode == 0, errors.read_text()


@pytest.mark.parametrize("path", CHAPTERS, ids=name_of)
@pytest.mark.slow
def test_chapter_through_papermill(path, tmp_path):
    command = [sys.executable, "-m", "papermill", path, tmp_path / "out.ipynb"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | OFFLINE, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
