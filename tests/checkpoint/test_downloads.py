"""Downloads, by the Hub's real client from a made-up Hub on this machine."""

import hashlib
import io
import json
import multiprocessing
import os
import re
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stdout, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import pytest
from conftest import FIXTURES, firewing_json
from ggufs import GGUF, in_lm_studio, in_ollama, with_type

from firewing.api.unloaded import UnloadedModel
from firewing.base.errors import FirewingError
from firewing.checkpoint.catalog import read_catalog
from firewing.checkpoint.headers import header_bytes
from firewing.checkpoint.hub import TOKENIZER_FILES
from firewing.checkpoint.lock import lock_folder
from firewing.checkpoint.sources import locate
from firewing.cli.main import main
from firewing.loading.weight_map import locate_model

MODEL, COMMIT, WEIGHTS = "someone/small", "a" * 40, "model.safetensors"
INDEX, HEADER = "model.safetensors.index.json", 2**17  # the bytes that reading a header costs


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server.hub, unquote(self.path).partition("/resolve/")[2].partition("/")[2]
        hub.requests += 1
        status, code = hub.refusals.get("file" if name in hub.files else "listing", (200, None))
        fault = (hub.faults.get((self.command, name)) or [None]).pop(0)
        if fault == "hang up":
            return name, 0, b""
        status, extra = fault if isinstance(fault, tuple) else (status, {})
        siblings = [
            {"rfilename": name, "size": len(data) if hub.lists_sizes else None} for name, data in hub.files.items()
        ]
        listing = {"id": MODEL, "sha": hub.commit, "siblings": siblings}
        body = hub.served.get(name) or hub.files.get(name) or json.dumps(listing).encode()
        body = body if status == 200 else b"No."
        first, size = 0, hub.sizes.get(name, len(body))
        if (span := re.findall(r"\d+", self.headers.get("Range", ""))) and hub.ranges and status == 200:
            first, status = int(span[0]), 206
            size = len(body := body[first : int(span[1]) + 1])
        self.send_response(status)
        headers = {"X-Repo-Commit": hub.commit, "ETag": hub.digest(name), "X-Error-Code": code}
        for key, value in (headers | extra | {"Content-Length": size}).items():
            if value:
                self.send_header(key, str(value))
        self.end_headers()
        body = body[: {"no body": 0, "half a body": len(body) // 2}.get(str(fault))]
        return name, first, body[: max(0, hub.breaks_at.get(name, 2**62) - first)]

    def do_GET(self):
        hub, (name, first, body) = self.server.hub, self.do_HEAD()
        hub.fetched += [name] * (name in hub.files and not first)
        hub.sent[name] += len(body)
        with suppress(ConnectionError):  # a reader of headers hangs up
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def use(cache):
    stores = dict(LMSTUDIO_HOME=str(cache.parent / "lmstudio"), OLLAMA_MODELS=str(cache.parent / "ollama"))
    os.environ.update(stores, HF_HUB_CACHE=str(cache), FIREWING_CACHE=os.environ["HF_HOME"])


def command(cache, arguments):
    """Runs in the client's process. Returns what the command printed, or its error."""
    use(cache)
    try:
        with redirect_stdout(io.StringIO()) as out, mock.patch("time.sleep"):
            main(arguments)
    except SystemExit as end:
        return end.code or out.getvalue()


def fetch(cache, links, free, constants, find):
    """Runs in the client's process. Returns the folder or the error, and the pauses that were asked for."""
    use(cache)
    with (
        nullcontext() if links else mock.patch("os.symlink", side_effect=OSError),
        mock.patch("firewing.base.host.free_bytes", return_value=free),
        mock.patch.multiple("huggingface_hub.constants", **{"HF_HUB_DISABLE_XET": True} | constants),
        mock.patch("time.sleep") as sleep,
    ):
        try:
            found = find(MODEL)
        except FirewingError as error:
            found = error
        return found, [call.args[0] for call in sleep.call_args_list]


def files_of(folder):
    return {path.name: path.read_bytes() for path in (FIXTURES / folder).iterdir() if path.suffix != ".npz"}


class Hub:
    """One fixture as a repository. `served` and `sizes` may be made to differ from what it publishes.

    `faults` has what befalls the next requests of a method and a file, where the listing is the file without a name.
    """

    def __init__(self, client, cache):
        self.client, self.cache, self.commit = client, cache, COMMIT
        self.files, self.faults = files_of("granite-small"), {}
        self.served, self.sizes, self.refusals, self.fetched, self.requests = {}, {}, {}, [], 0
        self.ranges, self.lists_sizes, self.breaks_at, self.sent = True, False, {}, Counter()

    def run(self, *arguments):
        self.fetched, self.requests, self.sent = [], 0, Counter()
        return self.client.submit(command, self.cache, list(arguments)).result()

    def json(self, *arguments):
        assert (text := self.run(*arguments, "--json")).startswith("{"), text
        return json.loads(text)

    def digest(self, name):
        data = self.files.get(name, b"")
        return (
            hashlib.sha256(data)
            if name.endswith((".safetensors", ".gguf"))
            else hashlib.sha1(b"blob %d\0" % len(data) + data)
        ).hexdigest()

    def locate(self, links=True, free=10**12, find=locate_model, **constants):
        self.fetched, self.requests, self.sent = [], 0, Counter()
        found, self.pauses = self.client.submit(fetch, self.cache, links, free, constants, find).result()
        if isinstance(found, Exception):
            raise found
        return found

    def snapshot(self, *left_out):
        """What another program leaves in the cache, which keeps no listing."""
        (folder := self.cache / "models--someone--small/snapshots" / COMMIT).mkdir(parents=True)
        (folder.parents[1] / "refs").mkdir()
        (folder.parents[1] / "refs/main").write_text(COMMIT)
        for name in self.files.keys() - set(left_out):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(self.files[name])
        return folder

    def edit(self, name, change):
        change(value := json.loads(self.files[name]))
        self.files[name] = json.dumps(value).encode()


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    """The server, and a process for the client, which reads the Hub's address once, as it is imported."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        env |= {"HF_HOME": str(tmp_path_factory.mktemp("hf")), "HF_HUB_DISABLE_TELEMETRY": "1"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            with mock.patch.dict(os.environ, env):
                client.submit(int).result()
            server.state = env["HF_HOME"]
            yield server, client
        server.shutdown()


@pytest.fixture
def hub(ends, tmp_path, monkeypatch):
    server, client = ends
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("FIREWING_CACHE", server.state)
    shutil.rmtree(f"{server.state}/packs", ignore_errors=True)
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
    assert hub.fetched == ["config.json", WEIGHTS, WEIGHTS, "config.json"]  # the header, then the file
    folder = hub.locate(links, free=len(hub.files[WEIGHTS]) // 2)
    assert (folder / WEIGHTS).is_symlink() == links and hub.sent[WEIGHTS] == HEADER
    assert locate(MODEL, fetch=False) == folder


def test_a_download_is_refused_beforehand_without_room(hub):
    hub.sizes[WEIGHTS] = 10**18
    with pytest.raises(FirewingError, match="not enough disk space"):
        hub.locate()
    assert hub.fetched == ["config.json", WEIGHTS] and hub.sent[WEIGHTS] == HEADER


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"model_type": "llama"}, "architecture 'llama'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization 'awq'"),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, "quantization 'NVFP4'"),
        ({"quantization_config": {"quant_method": "mxfp8"}}, "quantization 'mxfp8'"),
        ({"quantization": {"bits": 4, "lm_head": {"bits": 6, "mode": "mxfp6"}}}, "quantization 'mxfp6'"),
        ({"quantization": {"mode": "nvfp4", "experts": {"global_scale": True}}}, "quantization 'global_scale'"),
        ({"quantization": {"mode": "nvfp4", "lm_head": {"quantize_input": True}}}, "quantization 'quantize_input'"),
        ({"quantization": {"mode": "mxfp8"}, "quantize_activations": True}, "quantization 'quantize_activations'"),
        ({"quantization": {"mode": "nvfp4", "group_size": 32}}, "group_size 32"),
        ({"quantization": {"bits": 4, "group_size": 16}}, "group_size 16"),
        ({"quantization": {"bits": 1, "group_size": 64}}, "bits 1"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "weight_block_size"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_its_config_alone(hub, change, cause):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    with pytest.raises(FirewingError, match=f"was not downloaded.*{cause}"):
        hub.locate(free=0)
    assert hub.fetched == ["config.json"] and not hub.cache.exists()


def test_pack_refuses_a_model_before_its_download(hub, tmp_path):
    hub.edit("config.json", lambda config: config.update(model_type="llama"))
    assert "architecture 'llama'" in hub.run("pack", MODEL, str(tmp_path / "pack")) and not hub.cache.exists()


def test_a_pack_is_downloaded_with_every_file_that_its_manifest_lists(hub, copy_of, tmp_path):
    ((source := copy_of("granite-small")) / "golden.npz").rename(source / "merges.txt")
    hub.run("pack", str(source), str(pack := tmp_path / "pack"))
    hub.files = files_of(pack)
    merges = hub.files.pop("merges.txt")
    assert "lacks 'merges.txt'" in hub.run("pull", MODEL) and not hub.cache.exists()
    hub.files["merges.txt"] = merges
    assert hub.json("pull", MODEL)["format"].startswith("pack") and hub.locate() and not hub.requests


@pytest.mark.parametrize("name", sorted(TOKENIZER_FILES))
def test_a_download_that_lacks_a_small_file_is_completed_or_refused(hub, tmp_path, name):
    (file := hub.locate() / name).resolve().unlink()
    with pytest.raises(FirewingError, match=f"lacks {name}.*HF_HUB_OFFLINE.*name its folder: {file.parent}"):
        hub.locate(HF_HUB_OFFLINE=True)
    assert f"lacks {name}" in hub.run("lock", MODEL, "--output", str(tmp_path / "lock"))
    assert f"lacks {name}" in hub.json("models")["others"][0]["problem"]
    hub.locate()
    assert hub.fetched == [name] and file.read_bytes() == hub.files[name]


def test_what_another_program_has_completed_opens_offline(hub):
    hub.files["video_preprocessor_config.json"] = b"{}"
    hub.edit("tokenizer_config.json", lambda config: config.update(chat_template="{{ messages }}"))
    del hub.files["chat_template.jinja"], hub.files["generation_config.json"]
    assert hub.snapshot("video_preprocessor_config.json") == (folder := hub.locate(HF_HUB_OFFLINE=True))
    assert [it["name"] for it in hub.json("models")["models"]] == [MODEL]
    assert hub.locate() == folder and hub.fetched == ["video_preprocessor_config.json"]
    (folder / "video_preprocessor_config.json").unlink()
    assert hub.locate(HF_HUB_OFFLINE=True) == folder


def test_a_fresh_process_downloads(hub, ends, tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{ends[0].server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    assert firewing_json("pull", MODEL, env=env | {"HF_HOME": str(tmp_path)})["name"] == MODEL
    assert WEIGHTS in hub.fetched


def test_a_template_in_the_tokenizers_config_does_not_stand_for_the_repositorys_own(hub):
    hub.edit("tokenizer_config.json", lambda config: config.update(chat_template="an older one"))
    folder = hub.snapshot("chat_template.jinja")
    assert hub.locate() == folder and hub.fetched == ["chat_template.jinja"]


@pytest.mark.parametrize("witness", ["the Hub", "a marker", "the client's listing"])
def test_a_snapshot_is_whole_once_its_repository_is_known_to_lack_the_rest(hub, witness):
    del hub.files["chat_template.jinja"]
    cached = (folder := hub.snapshot()).parents[1]
    with pytest.raises(FirewingError, match="lacks chat_template.jinja"):
        hub.locate(HF_HUB_OFFLINE=True)
    if witness == "the Hub":
        assert hub.locate() == folder and hub.requests == 1
    else:
        name = f".no_exist/{COMMIT}/chat_template.jinja" if witness == "a marker" else f"trees/{COMMIT}.json"
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(json.dumps({"format_version": 1, "files": dict.fromkeys(hub.files, {})}))
    assert hub.locate(HF_HUB_OFFLINE=True) == folder


@pytest.mark.parametrize("has_index", [True, False])
def test_a_snapshot_that_lacks_a_shard_is_completed_or_refused(hub, has_index):
    hub.files = files_of("qwen-small") | {"mtp.safetensors": header_bytes({"mtp.a": ("U8", [0])})}
    hub.edit(INDEX, lambda index: index["weight_map"].update({"mtp.a": "mtp.safetensors"}))
    if not has_index:
        del hub.files[INDEX]
    folder = hub.snapshot("mtp.safetensors")  # as mlx-lm leaves it
    with pytest.raises(FirewingError, match="HF_HUB_OFFLINE"):
        hub.locate(HF_HUB_OFFLINE=True)
    assert "mtp.a" in read_catalog(hub.locate()).tensors and hub.locate(HF_HUB_OFFLINE=True) == folder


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


REQUESTS = {  # its method, its file, and how many such requests come before it
    "listing": ("GET", "", 0),
    "metadata": ("HEAD", WEIGHTS, 0),
    "config": ("GET", "config.json", 0),
    "tokenizer": ("GET", "tokenizer.json", 0),
    "header": ("GET", WEIGHTS, 0),
    "mid-file": ("GET", WEIGHTS, 2),
}
FAULTS = [(429, {"RateLimit": '"api";r=0;t=40'}), (429, {"Retry-After": 20}), (503, {}), "hang up"]


@pytest.mark.parametrize("request_", REQUESTS)
def test_every_request_outlives_a_rate_limit_a_server_error_and_a_dropped_connection(hub, request_):
    method, name, before = REQUESTS[request_]
    hub.faults[method, name] = [None] * before + FAULTS + ["no body", "half a body"] * (method == "GET" and bool(name))
    folder = hub.locate()
    assert files_of(folder) == hub.files and not hub.faults[method, name]
    assert hub.pauses == [41, 21, 4, 8] + [1] * (method == "GET" and bool(name))


@pytest.mark.parametrize("request_", ["listing", "metadata", "mid-file"])
def test_when_retries_run_out_the_cause_is_named(hub, request_):
    method, name, before = REQUESTS[request_]
    causes = [((429, {}), "rate limit"), ((502, {}), r"server error \(502\)"), ("hang up", "disconnected")]
    body = {"listing": [("no body", "closed connection")], "mid-file": [("no body", "breaking or stalling at byte")]}
    for fault, cause in causes + body.get(request_, []):
        shutil.rmtree(hub.cache, ignore_errors=True)
        hub.faults[method, name] = [None] * before + [fault] * 6
        with pytest.raises(FirewingError, match=cause) as caught:
            hub.locate()
        assert "Check the name" not in str(caught.value) and hub.pauses == [1, 2, 4, 8, 8]


def test_without_a_network_nothing_is_waited_for(hub):
    with socket.socket() as deaf:  # ours, and not listening
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(FirewingError, match="refused. Check the connection"):
            hub.locate(ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert not hub.pauses
    with pytest.raises(FirewingError, match="HF_HUB_OFFLINE is set"):
        hub.locate(HF_HUB_OFFLINE=True)
    assert not hub.pauses and not hub.requests


def test_the_hubs_own_client_fetches_the_weights_if_the_user_says_so(hub):
    assert files_of(hub.locate(HF_HUB_DISABLE_XET=False)) == hub.files and (hub.cache / ".locks").exists()


def placing(file):
    return lambda index: index["weight_map"].update({"vision_tower.a": file})


def of_the_source(index):
    index["weight_map"] = {f"a.{n}": f"model-{n:05}-of-00013.safetensors" for n in range(1, 14)}


ODD_INDEXES = {
    "subfolder": placing("optiq/optiq_vision.safetensors"),
    "absent file": placing("vision.safetensors"),
    "other shards": of_the_source,
    "other tensors": lambda index: index.update(weight_map={f"a.{k}": v for k, v in index["weight_map"].items()}),
}


@pytest.mark.parametrize("oddity", ODD_INDEXES)
def test_what_mlx_lm_opens_is_opened_whatever_its_index_says(hub, tmp_path, oddity):
    hub.files = files_of("qwen-small") | dict.fromkeys(["optiq/optiq_vision.safetensors", "a.safetensors"], b"other")
    hub.edit(INDEX, ODD_INDEXES[oddity])
    plan = hub.json("plan", MODEL, "--machine", "m1-mini-16gb")
    pulled = hub.json("pull", MODEL)
    assert set(hub.fetched) == set(files_of("qwen-small")) and pulled["bytes"] == plan["disk"]["model_bytes"]
    assert hub.json("models") == {"models": [pulled], "others": []} and hub.locate() and not hub.requests
    shutil.rmtree(hub.cache)
    folder = shutil.copytree(hub.snapshot(), tmp_path / "clone")
    assert read_catalog(folder).tensors.keys() == read_catalog(FIXTURES / "qwen-small").tensors.keys()
    assert hub.json("lock", str(folder), "--output", str(tmp_path / "lock"))["files"] == len(hub.files)
    assert hub.locate() and hub.requests <= 1 and not hub.fetched


def test_a_pack_takes_its_prompts_from_a_source_with_weights_in_a_subfolder(hub, copy_of, tmp_path):
    ((source := copy_of("granite-small")) / "optiq").mkdir()
    (source / "optiq/mtp.safetensors").write_bytes(b"other")
    hub.json("pack", str(source), str(pack := tmp_path / "pack"), "--format", "q4")
    assert UnloadedModel(pack, prompts_from=source).exact


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", "optiq/../../a.safetensors", "..\\a", ""])
def test_an_index_that_leads_outside_its_folder_is_refused_beforehand(hub, name):
    hub.files = files_of("qwen-small")
    hub.edit(INDEX, placing(name))
    assert "outside the checkpoint's folder" in hub.run("pull", MODEL) and hub.fetched == ["config.json", INDEX]


@pytest.mark.parametrize("change", [lambda index: None, of_the_source])
def test_a_repository_that_lacks_a_shard_is_refused_beforehand(hub, change):
    hub.files = files_of("qwen-small")
    hub.edit(INDEX, change)
    del hub.files[shard := max(name for name in hub.files if name.endswith(".safetensors"))]
    assert f"lacks '{shard}'" in hub.run("pull", MODEL) and hub.fetched == ["config.json", INDEX]
    assert f"{shard} is missing" in hub.run("census", str(hub.snapshot()))


def test_a_model_that_cannot_run_is_refused_by_its_headers(hub):
    whole = hub.files[WEIGHTS]
    hub.edit("config.json", lambda config: config.update(num_hidden_layers=2))
    for hub.files[WEIGHTS], cause in [(whole[:-1], "truncated"), (whole, "no use")]:
        with pytest.raises(FirewingError, match=f"was not downloaded.*{cause}"):
            hub.locate()
        assert hub.sent[WEIGHTS] == HEADER and not hub.cache.exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_pull_resumes_inside_a_file_and_leaves_other_copies_of_the_weights(hub, ranges):
    hub.files |= dict.fromkeys(["original/model.safetensors", "original/config.json", "metal/model.bin"], b"a copy")
    hub.breaks_at[WEIGHTS], hub.ranges, size = 300_000, ranges, len(hub.files[WEIGHTS])
    assert "run the command again" in hub.run("pull", MODEL) and (found := hub.json("models"))["models"] == []
    assert [(it["name"], it["bytes"]) for it in found["others"]] == [(MODEL, 300_000)]
    assert hub.json("plan", MODEL, "--machine", "m1-mini-16gb")["downloaded"] is False
    hub.breaks_at = {}
    pulled = hub.json("pull", MODEL)
    assert hub.sent[WEIGHTS] == (HEADER + size - 300_000 if ranges else 2 * size)
    assert not any("/" in name for name in hub.sent)
    assert (locate(MODEL, fetch=False) / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert not list(hub.cache.rglob("*.incomplete"))
    assert hub.json("models") == {"models": [pulled], "others": []} and not hub.requests


@pytest.mark.parametrize("name", ["granite-small", "qwen-small", "gemma-small", "gpt-oss-small", "mlx/qwen35-small"])
def test_a_plan_from_the_hubs_headers_is_that_of_the_download(hub, name):
    hub.files = files_of(name)
    before = hub.json("plan", MODEL, "--machine", "m1-mini-16gb")
    assert not hub.cache.exists() and max(hub.sent.values()) <= 2**17
    hub.run("pull", MODEL)
    assert hub.json("plan", MODEL, "--machine", "m1-mini-16gb") == before | {"downloaded": True} and not hub.requests
    assert before["disk"]["model_bytes"] == sum(map(len, hub.files.values()))


def test_a_plan_measures_this_machine_and_says_what_is_not_supported(hub):
    plan = hub.json("plan", MODEL)
    assert plan["speed"]["kind"] == "prediction" and plan["speed"]["decode_tokens_per_second"] > 0
    assert plan["disk"]["missing_bytes"] == plan["disk"]["model_bytes"] > len(hub.files[WEIGHTS])
    config = json.loads(hub.files["config.json"])
    for change, cause in [({"model_type": "llama"}, "architecture 'llama'"), ({"num_hidden_layers": 2}, "no use")]:
        hub.files["config.json"] = json.dumps(config | change).encode()
        assert cause in hub.run("plan", MODEL)
    del hub.files[WEIGHTS]
    assert "no GGUF model" in hub.run("plan", MODEL)


@pytest.fixture
def releases(hub):
    """A repository as quantizers publish them, with a config.json but no safetensors."""
    mixed, hub.lists_sizes = (GGUF / "granite.gguf").read_bytes(), True
    hub.files = {"config.json": hub.files["config.json"], "mmproj-F16.gguf": b"GGUF", "mtp-m-Q8_0.gguf": b"GGUF"}
    hub.files |= {"m-UD-Q4_K_M.gguf": mixed, "m-BF16.gguf": (GGUF / "granite-bf16.gguf").read_bytes() + bytes(10**5)}
    hub.files |= {f"m-{label}.gguf": with_type(mixed, "blk.0.ffn_gate_exps.weight", 35) for label in ("Q2_K", "IQ4_NL")}
    hub.files |= {f"Q5_0/{part.name.replace('qwen3', 'm-Q5_0')}": part.read_bytes() for part in GGUF.glob("qwen3-*")}
    return hub


def test_only_the_files_of_the_named_quantization_are_downloaded(releases, tmp_path):
    hub = releases
    for name, fault in [(MODEL, "holds 5 GGUF models"), (f"{MODEL}:Q8_0", "has no GGUF model 'Q8_0'")]:
        assert fault in (text := hub.run("pull", name)) and f"\n  {MODEL}:UD-Q4_K_M (462" in text and not hub.fetched
    plan = hub.json("plan", name := f"{MODEL}:q5_0", "--machine", "m1-mini-16gb")
    assert not hub.cache.exists() and hub.json("pull", name)["bytes"] == plan["disk"]["model_bytes"]
    assert sorted(it.name for it in hub.cache.glob("*/snapshots/*/**/*.gguf")) == [
        f"m-Q5_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)
    ]
    assert hub.json("generate", "Hi", "--model", name, "--max-tokens", "2")["mode"] == "modified" and not hub.requests
    lock = hub.json("lock", name, "--output", str(tmp_path / "lock"))
    assert (lock["model"], lock["revision"], lock["files"]) == (f"{MODEL}:Q5_0", COMMIT, 3)
    hub.commit = "b" * 40
    assert hub.json("pull", f"{MODEL}:BF16")["mode"] == "exact" and hub.json("verify", name)["ok"]
    assert [it["name"] for it in hub.json("models")["models"]] == [f"{MODEL}:Q5_0", f"{MODEL}:BF16"]
    assert "holds 2 GGUF models" in hub.run("census", MODEL)


def test_a_label_without_its_prefix_never_hides_the_release_that_has_that_very_label(releases):
    hub, name = releases, f"{MODEL}:Q4_K_M"
    assert (path := hub.json("pull", name)["path"]).endswith("m-UD-Q4_K_M.gguf")
    assert hub.json("pull", name)["path"] == path and not hub.fetched
    hub.refusals["listing"] = 400, None
    assert hub.json("pull", name)["path"] == path
    hub.refusals, hub.files["m-Q4_K_M.gguf"] = {}, hub.files["m-BF16.gguf"]
    assert hub.json("pull", name)["path"].endswith("/m-Q4_K_M.gguf")


def test_a_release_that_cannot_run_is_refused_by_its_header(releases):
    hub = releases
    for verb in ("pull", "plan"):
        text = hub.run(verb, f"{MODEL}:Q2_K")
        assert "type TQ2_0" in text
        assert max(hub.sent.values()) <= 2**17 and not hub.cache.exists()
    hub.files["m-Q6_K.gguf"] = hub.files["m-BF16.gguf"].replace(b"refact", b"falcon")
    assert "pre-tokenizer 'falcon'" in hub.run("pull", f"{MODEL}:Q6_K") and not hub.cache.exists()
    del hub.files["Q5_0/m-Q5_0-00002-of-00003.gguf"]
    assert "upload may be unfinished" in hub.run("pull", f"{MODEL}:Q5_0")
    hub.served["m-BF16.gguf"] = hub.files["m-BF16.gguf"][:-1] + b"?"
    assert "does not have the hash" in hub.run("pull", f"{MODEL}:BF16") and not list(hub.cache.glob("*/blobs/*"))


def test_a_url_downloads_the_release_on_its_page(releases):
    hub, page = releases, f"https://huggingface.co/{MODEL}"
    hub.files["m (2)+Q6_K.gguf"] = hub.files["m-UD-Q4_K_M.gguf"]
    path = hub.json("pull", f"{page}/tree/main/Q5_0/")["path"]
    for name in (f"hf.co/{MODEL}:q5_0", f"{page}/blob/main/Q5_0/m-Q5_0-00002-of-00003.gguf", page):
        assert hub.json("pull", name)["path"] == path and not hub.requests
    assert hub.json("pull", f"{page}/resolve/main/m%20(2)%2BQ6_K.gguf?download=true")["path"].endswith("+Q6_K.gguf")
    assert all(hub.json("census", it["name"]) for it in hub.json("models")["models"])


def test_what_another_program_has_is_not_downloaded_again(releases, tmp_path):
    hub, page = releases, f"https://huggingface.co/{MODEL}"
    folder = in_lm_studio(tmp_path / "lmstudio/models", MODEL.title(), *GGUF.glob("qwen3-*"), named=("qwen3", "m-Q5_0"))
    mixed = in_ollama(tmp_path / "ollama", f"hf.co/{MODEL}/UD-Q4_K_M", hub.files["m-UD-Q4_K_M.gguf"])
    latest = in_ollama(tmp_path / "ollama", f"hf.co/{MODEL}/latest", hub.files["m-BF16.gguf"])
    first = folder / "m-Q5_0-00001-of-00003.gguf"
    for name, path, asks in [
        (f"{MODEL}:q5_0", first, False),
        (f"hf.co/{MODEL}:UD-Q4_K_M", mixed, False),
        (f"{MODEL}:Q4_K_M", mixed, True),
        (f"{page}/tree/main/Q5_0", first, True),
        (f"{page}/blob/main/m-UD-Q4_K_M.gguf", mixed, True),
        (f"{MODEL}:BF16", latest, True),
    ]:
        assert hub.json("pull", name)["path"] == str(path) and bool(hub.requests) == asks and not hub.cache.exists()
    assert "does not list it" in hub.run("generate", "Hi", "--model", f"lmstudio:{MODEL}:BF16") and not hub.requests
    assert hub.json("pull", f"{MODEL}:UD-Q4_K_M@{COMMIT}")["path"].startswith(str(hub.cache))
    (folder / "m-Q5_0-00003-of-00003.gguf").unlink()
    assert hub.json("pull", f"{MODEL}:Q5_0")["path"].startswith(str(hub.cache))


def test_a_wrong_file_that_the_cache_only_links_to_is_not_removed(hub, tmp_path):
    (theirs := tmp_path / "theirs").write_bytes(hub.files["tokenizer.json"] + b" ")
    (hub.snapshot(WEIGHTS, "tokenizer.json") / "tokenizer.json").symlink_to(theirs)
    assert "does not have the hash" in hub.run("pull", MODEL) and theirs.exists()
    assert hub.json("pull", MODEL)


def test_models_lists_packs_and_named_folders_and_says_why_others_cannot_run(hub, tmp_path):
    hub.run("pull", MODEL)
    hub.run("pack", MODEL, str(pack := tmp_path / "somewhere/pack"), "--format", "q4")
    (other := hub.cache / "models--someone--bert/snapshots/1").mkdir(parents=True)
    (other / "config.json").write_text('{"model_type": "bert"}')
    (mine := tmp_path / "mine/deeper").mkdir(parents=True)
    shutil.copy(GGUF / "gemma4.gguf", mine)
    (mine / "cut.gguf").write_bytes((GGUF / "gemma4.gguf").read_bytes()[:-100])
    found = hub.json("models", str(mine.parent))
    formats = {str(pack): "pack q4", str(mine / "gemma4.gguf"): "GGUF", MODEL: "safetensors"}
    assert {it["name"]: it["format"] for it in found["models"]} == formats
    assert ["truncated" in it["problem"] for it in found["others"]] == [True]
    shutil.rmtree(pack)
    assert str(pack) not in (text := hub.run("models")) and MODEL in text and "hf cache rm" in text
    assert "is not a folder" in hub.run("models", str(pack))
