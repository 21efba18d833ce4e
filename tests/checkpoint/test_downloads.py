"""Downloads, by the Hub's real client from a made-up Hub on this machine."""

import hashlib
import json
import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from conftest import FIXTURES

from firewing.base.errors import FirewingError
from firewing.checkpoint.sources import locate
from firewing.checkpoint.verification import lock_folder
from firewing.loading.blueprint import locate_model

MODEL, COMMIT, WEIGHTS = "someone/small", "a" * 40, "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server.hub, self.path.rpartition("/")[2]
        hub.requests += 1
        status, code = hub.refusals.get("file" if name in hub.files else "listing", (200, None))
        listing = {"id": MODEL, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
        body = hub.served.get(name) or hub.files.get(name) or json.dumps(listing).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": hub.commit, "ETag": hub.digest(name), "X-Error-Code": code}
        for key, value in (headers | {"Content-Length": hub.sizes.get(name, len(body))}).items():
            if value:
                self.send_header(key, str(value))
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.hub.fetched += [name] * (name in self.server.hub.files)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def fetch(cache, links, free):
    """Runs in the client's process. Returns the folder and the warnings."""
    os.environ["HF_HUB_CACHE"] = str(cache)
    with (
        nullcontext() if links else mock.patch("os.symlink", side_effect=OSError),
        mock.patch("firewing.base.host.free_bytes", return_value=free),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        return locate_model(MODEL), [str(it.message) for it in caught]


class Hub:
    """One fixture as a repository. `served` and `sizes` may be made to differ from what it publishes."""

    def __init__(self, client, cache):
        self.client, self.cache, self.commit = client, cache, COMMIT
        self.files = {path.name: path.read_bytes() for path in (FIXTURES / "granite-small").iterdir()}
        self.served, self.sizes, self.refusals, self.fetched, self.requests = {}, {}, {}, [], 0

    def digest(self, name):
        data = self.files.get(name, b"")
        return (hashlib.sha256(data) if name == WEIGHTS else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()

    def locate(self, links=True, free=10**12):
        self.fetched, self.requests = [], 0
        folder, self.warnings = self.client.submit(fetch, self.cache, links, free).result()
        return folder


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    """The server, and a process for the client, which reads the Hub's address once, as it is imported."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        env |= {"HF_HOME": str(tmp_path_factory.mktemp("hf")), "HF_HUB_DISABLE_TELEMETRY": "1"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            with mock.patch.dict(os.environ, env | {"FIREWING_CACHE": env["HF_HOME"]}):
                client.submit(int).result()
            server.state = env["HF_HOME"]
            yield server, client
        server.shutdown()


@pytest.fixture
def hub(ends, tmp_path, monkeypatch):
    server, client = ends
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("FIREWING_CACHE", server.state)
    server.hub = Hub(client, tmp_path / "hub")
    return server.hub


@pytest.mark.parametrize("links", [True, False])
def test_a_download_is_checked_against_the_hub_and_resumes_in_the_room_that_is_left(hub, links):
    for name in ("tokenizer.json", WEIGHTS):
        hub.served = {name: hub.files[name][:-1] + b"?"}
        with pytest.raises(FirewingError, match=f"{name} of someone/small does not have the hash"):
            hub.locate(links)
    hub.served = {}
    (hub.locate(links) / "config.json").unlink()
    assert hub.fetched == ["config.json", WEIGHTS, "config.json"]
    folder = hub.locate(links, free=len(hub.files[WEIGHTS]) // 2)
    assert (folder / WEIGHTS).is_symlink() == links and WEIGHTS not in hub.fetched
    assert locate(MODEL, fetch=False) == folder


def test_a_download_is_refused_beforehand_without_room(hub):
    hub.sizes[WEIGHTS] = 10**18
    with pytest.raises(FirewingError, match="not enough disk space"):
        hub.locate()
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"model_type": "llama"}, "architecture 'llama'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization 'awq'"),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, "quantization 'NVFP4'"),
        ({"quantization": {"bits": 4, "lm_head": {"bits": 8, "mode": "mxfp8"}}}, "quantization 'mxfp8'"),
        ({"quantization": {"bits": 1, "group_size": 64}}, "bits 1"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "weight_block_size"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_its_config_alone(hub, change, cause):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    with pytest.raises(FirewingError, match=f"was not downloaded.*{cause}"):
        hub.locate(free=0)
    assert hub.fetched == ["config.json"] and not hub.cache.exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "generation_config.json"])
def test_a_missing_small_file_is_fetched_and_one_that_the_hub_lacks_is_asked_for_once(hub, name):
    (file := hub.locate() / name).resolve().unlink()
    hub.locate()
    assert hub.fetched == [name] and file.read_bytes() == hub.files[name]
    file.unlink()
    hub.refusals["listing"] = 400, None
    assert hub.locate() == file.parent and f"lacks {name}" in hub.warnings[0]
    del hub.refusals["listing"], hub.files[name]
    assert hub.locate() and hub.requests and not hub.warnings
    assert hub.locate() and not hub.requests


def test_a_locked_snapshot_is_left_as_it_is(hub, tmp_path):
    ((folder := hub.locate()) / "generation_config.json").unlink()
    lock = lock_folder(folder, tmp_path / "model.lock")
    assert (lock.model, lock.revision) == (MODEL, COMMIT)
    assert hub.locate() == folder and not hub.requests


@pytest.mark.parametrize("xet", [False, True])
def test_a_lock_holds_the_weights_to_the_hubs_hash(hub, tmp_path, xet):
    blob = stored = ((folder := hub.locate()) / WEIGHTS).resolve()
    if xet:  # the client keeps such a file in a store for all repositories, under a hash of another kind
        (stored := hub.cache / "blobs" / "bb" / ("b" * 64)).parent.mkdir(parents=True)
        blob.symlink_to(os.path.relpath(blob.rename(stored), blob.parent))
    lock_folder(folder, tmp_path / "model.lock")
    stored.write_bytes(hub.files[WEIGHTS][:-1] + b"?")
    with pytest.raises(FirewingError, match=f"does not have the SHA-256 that the Hub gave it. Delete {stored} "):
        lock_folder(folder, tmp_path / "model.lock")


@pytest.mark.parametrize(
    "what, status, code, advice",
    [
        ("file", 401, "GatedRepo", "gated. Ask for access.*hf auth login"),
        ("file", 403, None, "token.*hf auth login"),
        ("listing", 404, "RepoNotFound", "Check the name.*hf auth login"),
        ("listing", 404, "RevisionNotFound", "no revision main"),
    ],
)
def test_a_refusal_by_the_hub_names_its_remedy(hub, what, status, code, advice):
    hub.refusals[what] = status, code
    with pytest.raises(FirewingError, match=advice):
        hub.locate()
