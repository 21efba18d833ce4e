"""Every notebook runs offline on the committed fixtures."""

import json
import os
import subprocess
import sys

import pytest
from conftest import NOTEBOOKS, ROOT

NAMES = ["00_lock", "10_forward", "20_speculative", "30_storage", "40_diffusion"]
CHAPTERS = [ROOT / f"nbs/{name}.ipynb" for name in NAMES]
OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}


def name_of(path):
    return path.relative_to(ROOT / "nbs").with_suffix("").as_posix()


@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path not in CHAPTERS], ids=name_of)
def test_notebook(path, tmp_path):
    """Run as a script, which spares each of many notebooks the start of a kernel."""
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    (script := tmp_path / "cells.py").write_text("\n\n".join(cells))
    result = subprocess.run(
        [sys.executable, script], cwd=path.parent, env=os.environ | OFFLINE, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("path", CHAPTERS, ids=name_of)
def test_chapter_through_papermill(path, tmp_path):
    command = [sys.executable, "-m", "papermill", path, tmp_path / "out.ipynb"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | OFFLINE, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
