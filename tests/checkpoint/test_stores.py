"""Models in LM Studio's and Ollama's stores, under a made-up home folder, and the Hub's URLs."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
from conftest import FIXTURES, edit_json
from ggufs import GGUF, in_lm_studio, in_ollama, rewritten, with_type
from hypothesis import given
from hypothesis import strategies as st
from servers import serving

import firewing
from firewing.base.errors import CheckpointError
from firewing.base.files import setting
from firewing.checkpoint import sources
from firewing.checkpoint.sources import NotDownloaded, is_absent_target, locate, parse_hub_id
from firewing.checkpoint.stores import stored_models

GRANITE, LIBRARY = (GGUF / "granite.gguf").read_bytes(), "registry.ollama.ai/library"
MLX = sorted((FIXTURES / "mlx/qwen35-small").iterdir())
WHOLE = sorted((FIXTURES / "granite-small").iterdir())  # with a tokenizer and a template


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name, folder in dict(HOME=home, HF_HUB_CACHE=tmp_path / "hub", FIREWING_CACHE=tmp_path / "cache").items():
        monkeypatch.setenv(name, str(folder))
    monkeypatch.delenv("LMSTUDIO_HOME")
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr("firewing.checkpoint.stores.OLLAMA_SERVICE", str(tmp_path / "service"))
    monkeypatch.setattr(sources, "listing_of", lambda *_: pytest.fail("The Hub was asked."))
    return home


@pytest.fixture
def stores(home):
    return home / ".lmstudio/models", home / ".ollama/models"


def state_of(folder):
    return {it: (it.stat().st_mtime_ns, it.stat().st_ctime_ns) for it in [folder, *folder.rglob("*")]}


def test_every_listed_name_runs_and_nothing_in_the_stores_changes(home, stores, run, tmp_path):
    studio, ollama = stores
    in_lm_studio(studio, "Some One/m-GGUF", GGUF / "granite.gguf", named=("granite", "m-Q4_K_M"))
    in_lm_studio(studio, "Some One/m-GGUF", GGUF / "granite.gguf", named=("granite", "mmproj-F16"))
    in_lm_studio(studio, "someone/parts", *GGUF.glob("qwen3-*"), named=("qwen3", "m-Q5_0"))
    in_lm_studio(studio, "someone/m-MLX-4bit", *MLX)
    for manifest in (f"{LIBRARY}/granite/1b", "hf.co/someone/m/Q4_K_M", f"{LIBRARY}/granite/.DS_Store"):
        in_ollama(ollama, manifest, GRANITE)
    before, found = state_of(home), run("models")
    names = ["lmstudio:Some One/m-GGUF:Q4_K_M", mlx := "lmstudio:someone/m-MLX-4bit", "lmstudio:someone/parts:Q5_0"]
    names += ["ollama:hf.co/someone/m:Q4_K_M", blob := "ollama:granite:1b"]
    assert [it["name"] for it in found["models"]] == names and not found["others"]
    for it in found["models"]:
        assert run("lock", it["name"], "--output", tmp_path / "lock")["bytes"] == it["bytes"]
        assert run("verify", it["name"])["ok"] and run("census", it["name"])["tensors"]
    for name in (mlx, blob):
        assert run("plan", name, "--machine", "m1-mini-16gb")["model"] == name
        with firewing.load(name) as model:
            assert model.generate([1, 2, 3], max_tokens=1).mode == "modified"
    assert run("pack", mlx, tmp_path / "pack")["mode"]
    (link := tmp_path / "link").symlink_to(ollama)
    for command in (["lock", blob, "--output"], ["pack", mlx], ["twin"]):
        for place in (studio / "someone/m-MLX-4bit/new", link / "new"):
            assert "only reads" in run(*command, place)
    assert "is not a Hub id" in run("pull", blob) and "is a model, not a prompt" in run("generate", blob)
    assert state_of(home) == before


def test_a_blob_is_served_under_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    in_ollama(store, f"{LIBRARY}/granite/1b", GRANITE)
    before = state_of(store)
    with serving("--model", "ollama:granite:1b", "--keep-prefixes", "10MB", cache=tmp_path / "cache") as server:
        assert server.client.models.list().data[0].id == "ollama:granite:1b"
    assert state_of(store) == before


def test_what_cannot_run_is_listed_with_its_reason_beside_what_can(stores, run, tmp_path):
    (studio, ollama), reasons = stores, {}

    def add(name, reason, data=GRANITE, **options):
        reasons[f"ollama:{name}:latest"] = reason
        in_ollama(ollama, f"{LIBRARY}/{name}/latest", data, **options)
        return ollama / "manifests" / LIBRARY / name / "latest"

    def changed(**options):
        return rewritten("granite.gguf", tmp_path / "changed.gguf", **options).read_bytes()

    def of(architecture):
        return GRANITE.replace(b"granitemoe", architecture)

    add("dense", "is a dense model", changed(settings={"general.architecture": "llama"}))
    add("dense-kin", "is a dense model", changed(settings={"granitemoe.expert_count": None}))
    add("other", "has the unsupported architecture 'bailingmoe'", of(b"bailingmoe"))
    add("vocabulary-unread", "'bailingmoe'", of(b"bailingmoe")[: GRANITE.index(b"tokenizer.ggml.tokens") + 99])
    add("dialect", "Ollama's own dialect", changed(settings={"general.architecture": "gptoss"}))
    add("vision", "Ollama's own dialect", changed(tensors={"v.norm.weight": "output_norm.weight"}))
    add("type", "Q2_0", with_type(GRANITE, "blk.0.ffn_gate_exps.weight", 42))
    add("cut", "truncated", GRANITE[:-99])
    add("cloud", "cloud", kinds=())
    for name, kinds in dict(lora=("model", "adapter"), tensors=("tensor", "json"), two=("model", "model")).items():
        add(name, "an adapter, or weights in several blobs", kinds=kinds)
    add("empty", "not valid JSON").write_text("")
    add("odd", "must be a list").write_text('{"layers": 3}')
    os.truncate(add("huge", "larger than the limit"), 10**9)
    edit_json(add("gone", "is missing. Pull"), lambda it: it["layers"][0].update(digest="sha256:" + "0" * 64))
    edit_json(add("outside", "digest"), lambda it: it["layers"][0].update(digest=str(GGUF / "granite.gguf")))
    (partial := ollama / f"blobs/sha256-{'1' * 64}-partial").touch()
    for repository, file in {"begun": "downloading_m.gguf.part", "index": "model.safetensors.index.json"}.items():
        (in_lm_studio(studio, f"a/{repository}", *MLX) / file).touch()
    (in_lm_studio(studio, "a/dense", *MLX) / "config.json").write_text('{"model_type": "llama"}')
    in_lm_studio(studio, "a/parts", min(GGUF.glob("qwen3-*")))
    in_lm_studio(studio, "b/good", GGUF / "granite.gguf")
    (studio / "a/loop").symlink_to("loop")
    reasons |= {str(partial): "unfinished", "lmstudio:a/begun": "unfinished", "lmstudio:a/index": "not valid JSON"}
    reasons |= {"lmstudio:a/dense": "architecture 'llama'", "lmstudio:a/parts:qwen3": "00002-of-00003.gguf is missing"}
    found = run("models")
    assert [it["name"] for it in found["models"]] == ["lmstudio:b/good:granite"]
    problems = {it["name"]: it["problem"] for it in found["others"]}
    assert problems.keys() == reasons.keys() and not [name for name in reasons if reasons[name] not in problems[name]]
    for name in ("dense", "cloud", "gone", "outside"):
        assert reasons[f"ollama:{name}:latest"] in run("generate", "Hi", "--model", name)


def test_a_folder_that_may_not_be_read_is_listed_as_such(stores, run, monkeypatch, tmp_path):
    closed, listdir = [in_lm_studio(stores[0], "a/closed"), tmp_path / "service"], os.listdir
    in_ollama(stores[1], f"{LIBRARY}/granite/1b", GRANITE)

    def refusing(folder):
        if Path(folder) in closed:
            raise PermissionError(13, "Permission denied", str(folder))
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", refusing)
    found = run("models")
    assert [it["name"] for it in found["others"] if "denied" in it["problem"]] == ["lmstudio:a/closed", str(closed[1])]
    assert len(found["models"]) == 1


def test_lm_studios_store_is_found_as_lm_studio_finds_it(home, tmp_path, monkeypatch):
    def is_used(store):
        return in_lm_studio(store, "a/b", *MLX) == locate("lmstudio:a/b")

    assert is_used(home / ".lmstudio/models") and is_used(home / ".cache/lm-studio/models")
    (home / ".lmstudio-home-pointer").write_text(f"{tmp_path}/pointed\n")
    assert is_used(tmp_path / "pointed/models")
    monkeypatch.setenv("LMSTUDIO_HOME", str(chosen := tmp_path / "chosen"))
    assert is_used(chosen / "models")
    (chosen / "settings.json").write_text(json.dumps({"language": "en", "downloadsFolder": f"{tmp_path}/my disk"}))
    assert is_used(tmp_path / "my disk")
    for text in ("{", "[]", '{"downloadsFolder": 3}', '{"downloadsFolder": "/unplugged\\u0000"}'):
        (chosen / "settings.json").write_text(text)
        with pytest.warns(UserWarning, match="settings.json"):
            assert is_used(chosen / "models")


def test_ollamas_names_and_stores(stores, tmp_path, monkeypatch):
    service = in_ollama(tmp_path / "service", f"{LIBRARY}/Granite/latest", b"the service's")
    assert {locate(name) for name in ("granite", "GRANITE:latest", "ollama:granite")} == {service}
    own = in_ollama(stores[1], f"{LIBRARY}/granite/latest", b"the user's")
    assert [(it.name, it.path) for it in stored_models().values()] == [
        ("ollama:granite:latest", own),
        (str(service), service),
    ]
    for name in ("ollama:granite:8b", "ollama:../library/granite", "lmstudio:../..", "ollama:", Path("granite")):
        with pytest.raises(CheckpointError, match="does not list it"):
            locate(name)
    monkeypatch.setenv("OLLAMA_MODELS", f' "{tmp_path}/chosen"')
    chosen = in_ollama(tmp_path / "chosen", "box:5000/team/m/v1", b"")
    assert locate("box:5000/team/m:v1") == chosen and len(stored_models()) == 1


def test_a_name_without_a_prefix_means_the_cache_then_lm_studio_then_ollama(stores, tmp_path):
    name, file = "someone/m:Q4_K_M", dict(named=("granite", "m-Q4_K_M"))
    namesake = in_ollama(stores[1], "registry.ollama.ai/someone/m/Q4_K_M", GRANITE + b"not from the Hub")
    for hub_id in (name, f"hf.co/{name}"):
        with pytest.raises(NotDownloaded):
            locate(hub_id, fetch=False)
    assert in_ollama(stores[1], "huggingface.co/someone/m/Q4_K_M", GRANITE) == locate(name) == locate(f"hf.co/{name}")
    folder = in_lm_studio(stores[0], "someone/m", GGUF / "granite.gguf", **file)
    assert locate(name) == locate("someone/m") == folder / "m-Q4_K_M.gguf"
    shutil.copy(GGUF / "granite.gguf", folder / "m-Q8_0.gguf")
    with pytest.raises(CheckpointError, match="one of:\n  someone/m:Q4_K_M\n  someone/m:Q8_0"):
        locate("someone/m")
    cached = in_lm_studio(tmp_path / "hub", "models--someone--m/snapshots/1", GGUF / "granite.gguf", **file)
    assert [locate(it).parent for it in (name, f"lmstudio:{name}")] == [cached, folder]
    assert locate(f"ollama:{name}") == namesake
    in_lm_studio(stores[0], setting("model", "default"), *WHOLE)
    for pinned in (None, "someone/m:Q8_0@v2"):
        with pytest.raises(NotDownloaded):
            locate(pinned, fetch=False)
    assert is_absent_target(f"https://huggingface.co/{setting('target', 'model')}")


@pytest.mark.parametrize("damaged", ["m-Q4_K_M.gguf", "model.safetensors", "tokenizer.json"])
def test_a_damaged_copy_does_not_stand_for_its_hub_id(stores, damaged):
    files = [GGUF / "granite.gguf"] if damaged.endswith(".gguf") else WHOLE
    folder = in_lm_studio(stores[0], "someone/m", *files, named=("granite", "m-Q4_K_M"))
    assert locate("someone/m").is_relative_to(folder)
    file = folder / damaged
    file.unlink() if file.suffix == ".json" else os.truncate(file, file.stat().st_size - 99)
    with pytest.raises(NotDownloaded):
        locate("someone/m", fetch=False)


def test_a_name_with_another_tag_or_none_gets_those_that_are_there(stores):
    in_lm_studio(stores[0], "a/b", GGUF / "granite.gguf", named=("granite", "m-UD-Q2_K"))
    for manifest in (f"{LIBRARY}/granite/1b", f"{LIBRARY}/granite4/1b"):
        in_ollama(stores[1], manifest, GRANITE)
    meant = dict.fromkeys(["lmstudio:a/b", "lmstudio:A/B:Q2_K"], "lmstudio:a/b:UD-Q2_K")
    for name, listed in (meant | dict.fromkeys(["granite", "ollama:granite:3b"], "ollama:granite:1b")).items():
        with pytest.raises(CheckpointError, match=f"It lists:\n  {listed}$"):
            locate(name)


def test_an_unfinished_download_has_its_own_size_and_hides_no_neighbour(stores, run, tmp_path):
    folder = in_lm_studio(stores[0], "a/b", GGUF / "granite.gguf")
    for file in (folder / "Q8_0/m.gguf.part", tmp_path / "hub/models--c--d/blobs/1.firewing.incomplete"):
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(7))
    found = run("models")
    assert [it["name"] for it in found["models"]] == ["lmstudio:a/b:granite"]
    assert [(it["name"], it["bytes"]) for it in found["others"]] == [("c/d", 7), ("lmstudio:a/b", 7)]
    assert all("unfinished" in it["problem"] for it in found["others"])


URLS = {
    "hf.co/a/b:Q4_K_M": ("main", "Q4_K_M"),
    "huggingface.co/a/b:sub/m.gguf@v2": ("v2", "sub/m.gguf"),
    " HTTPS://www.HuggingFace.co/a/b/?local-app=ollama#usage\n": ("main", None),
    "http://hf.co/a/b%3AQ8_0": ("main", "Q8_0"),
    "https://huggingface.co/a/b/tree/main/": ("main", None),
    "https://huggingface.co/a/b?show_file_info=Q8%2Fm.gguf": ("main", "Q8/m.gguf"),
    "https://huggingface.co/a/b/tree/refs%2Fpr%2F3/UD-Q2_K_XL/": ("refs/pr/3", "UD-Q2_K_XL/"),
    "https://huggingface.co/a/b/blob/refs/pr/3/config.json": ("refs/pr/3", None),
    "https://huggingface.co/a/b/resolve/v2/Q8/m-00002-of-00002.gguf?download=true": ("v2", "Q8/m-00001-of-00002.gguf"),
}


def test_urls():
    assert {url: parse_hub_id(url) for url in URLS} == {url: ("a/b", *rest) for url, rest in URLS.items()}
    wrong = ["hf.co/a", "https://example.org/a/b", "https://huggingface.co.example.org/a/b", "hf.co/datasets/a/b"]
    wrong += ["hf.co/a/b/tree/%2E%2E%2F%2E%2E", "hf.co/%2E%2E/b", "hf.co/a%2Fc/b/tree/main", "hf.co/a/b/tree/%2Fetc"]
    assert not any(map(parse_hub_id, wrong))


@given(st.text("aZ0 .-_+%2F#?&=:@()é模"), st.sampled_from(["", "/", "?download=true"]))
def test_any_file_name_survives_its_url(stem, tail):
    url = f"https://huggingface.co/a/b/resolve/main/{quote(file := f'{stem}.gguf')}{tail}"
    assert parse_hub_id(url) == ("a/b", "main", file)
