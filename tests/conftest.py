import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from firewing.base.errors import CheckpointError
from firewing.checkpoint.sources import locate
from firewing.ops.backend import backends
from firewing.storage import cache as caching
from firewing.storage.loaders import ThreadLoader
from firewing.storage.reader import Reader

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
MAKERS = sorted(FIXTURES.glob("*.ipynb"))  # of the fixtures
SMALL_MODELS = ["granite-small", "qwen-small", "qwen-odd", "qwen-long"]
FAMILY_MODELS = ["qwen35-small", "gpt-oss-small", "gemma4-small", "qwen3-small"]
# A set with VNNI has the float kernels of the one without, and `ops/test_integers.py` runs them all.
_TWINS = {"avx512": "avx512vnni", "avxvnni": "avx2", "neon": "neondot"}
DISTINCT_BACKENDS = [form for form in backends() if _TWINS.get(form) not in backends()]

os.environ["FIREWING_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name
os.environ.update(LMSTUDIO_HOME=f"{_cache.name}/lmstudio", OLLAMA_MODELS=f"{_cache.name}/ollama")  # not the reader's
os.environ["FIREWING_KEEP_PREFIXES"] = "off"  # the tests that want them turn them on, in a folder of their own
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--list-skipped", type=Path, help="write the skipped tests to this file, for `pytest @FILE`")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked as slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: `./test --slow` and `.ci/run` run it")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-skipped"):
        skipped = {report.nodeid for report in terminalreporter.stats.get("skipped", [])}
        path.write_text("".join(f"{name}\n" for name in sorted(skipped)))


def run_firewing(*arguments, env=None, **options):
    """Run the command line of this checkout in a process of its own."""
    command = [sys.executable, "-c", "from firewing.cli.main import main; main()", *map(str, arguments)]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, env=env, **{"input": "", **options})


def firewing_json(*arguments, **options):
    """The JSON object that a successful command prints."""
    result = run_firewing(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """A command's JSON, or its error."""
    from firewing.cli.main import main

    monkeypatch.setenv("FIREWING_CACHE", str(tmp_path / "cache"))

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main([*map(str, arguments), "--json"])
        printed = capsys.readouterr().out
        return end.value.code or json.loads(printed)

    return run


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


@pytest.fixture(autouse=True)
def own_evidence(tmp_path, monkeypatch):
    """Where a test's records go. It sees none of the reader's own."""
    monkeypatch.setenv("FIREWING_EVIDENCE", str(folder := tmp_path / "evidence"))
    return folder


@pytest.fixture
def copy_of(tmp_path):
    """Copies a fixture, so that a test may damage it."""
    return lambda name: Path(shutil.copytree(FIXTURES / name, tmp_path / name))


PREAD = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64, use_errno=True
)


@pytest.fixture(params=["native", "python"])
def disk(request, monkeypatch):
    """A list whose one function makes every read, in the manner of `os.preadv`, under each of the two loaders."""
    functions = [os.preadv]

    def pread(descriptor, address, size, offset):
        try:
            return functions[0](
                descriptor, [memoryview((ctypes.c_char * size).from_address(address)).cast("B")], offset
            )
        except OSError as error:
            ctypes.set_errno(error.errno)
            return -1

    monkeypatch.setattr(os, "preadv", lambda *given: functions[0](*given))
    monkeypatch.setattr(Reader, "pread", ctypes.cast(callback := PREAD(pread), ctypes.c_void_p).value)
    if request.param == "python":
        monkeypatch.setattr(caching, "make_loader", lambda *given: (ThreadLoader(*given), None))
    yield functions
    del callback


@pytest.fixture(scope="session")
def granite():
    """The folder of the default model."""
    try:
        return locate()
    except CheckpointError as error:
        pytest.skip(f"needs the default model, a download of 2.7 GB: {error}")


@pytest.fixture(scope="session")
def qwen_files():
    """A folder with the target's config and chat template."""
    if not os.environ.get("FIREWING_QWEN_FILES"):
        pytest.skip("set FIREWING_QWEN_FILES to a folder with the files of Qwen3.8-Flash-Next")
    return Path(os.environ["FIREWING_QWEN_FILES"])


@pytest.fixture(scope="session")
def family_files():
    """A folder with one folder of config and chat template for each published model of the other families."""
    if not os.environ.get("FIREWING_FAMILY_FILES"):
        pytest.skip("set FIREWING_FAMILY_FILES to a folder with the files of Qwen3, Qwen3.5, Gemma 4 and gpt-oss")
    return Path(os.environ["FIREWING_FAMILY_FILES"])
