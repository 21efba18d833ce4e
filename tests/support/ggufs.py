"""Changed copies of the GGUF fixtures, and the stores in which other programs keep such files."""

import hashlib
import json

import gguf
from conftest import FIXTURES

GGUF = FIXTURES / "gguf"


def with_type(raw, name, number):
    """A file's bytes, with another type in the entry of one tensor."""
    at = raw.index(name.encode()) + len(name)
    at += 4 + 8 * raw[at]
    return raw[:at] + number.to_bytes(4, "little") + raw[at + 4 :]


def rewritten(name, out, settings=None, tensors=None):
    """A fixture through the package's writer. None removes a setting or a tensor, and a text is a tensor to copy."""
    source = gguf.GGUFReader(GGUF / name)
    fields = {key: it for key, it in source.fields.items() if not key.startswith("GGUF.")}
    values = {key: it.contents() for key, it in fields.items()} | (settings or {})
    writer = gguf.GGUFWriter(out, values.pop("general.architecture"))
    for key, value in values.items():
        if key not in (settings or {}):
            writer.add_key_value(key, value, *fields[key].types)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {it.name: it for it in source.tensors}
    for key, it in (stored | (tensors or {})).items():
        if isinstance(it := stored[it] if isinstance(it, str) else it, gguf.ReaderTensor):
            writer.add_tensor(key, it.data, raw_dtype=it.tensor_type)
        elif it is not None:
            writer.add_tensor(key, *it)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def in_lm_studio(store, repository, *files, named=("", "")):
    """Puts files where LM Studio would, with one word of their names replaced. Returns the repository's folder."""
    (folder := store / repository).mkdir(parents=True, exist_ok=True)
    for file in files:
        (folder / file.name.replace(*named)).write_bytes(file.read_bytes())
    return folder


def in_ollama(store, manifest, data, kinds=("model", "template")):
    """Writes `manifests/HOST/NAMESPACE/MODEL/TAG` and its blob, as Ollama would. Returns the blob."""
    digest, file = hashlib.sha256(data).hexdigest(), store / "manifests" / manifest
    layer = {"digest": f"sha256:{digest}", "size": len(data)}
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", **layer} for kind in kinds]
    for folder in (file.parent, store / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"schemaVersion": 2, "config": layer, "layers": layers or None}))
    (blob := store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return blob
