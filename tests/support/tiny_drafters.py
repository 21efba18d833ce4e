"""The untrained drafters of `qwen-small`. `fixtures/tiny_drafters.ipynb` makes them, and checks them."""

import shutil
from pathlib import Path

from firewing.base.files import project_root, read_object, write_json
from firewing.checkpoint.catalog import INDEX_FILE, read_shards, shards_in


def drafter_fixture(name: str) -> Path:
    """`mtp`, `dflash` or `dflash2`, or the file `golden.npz`."""
    return project_root() / "fixtures/qwen-small-drafters" / name


def with_mtp_head(folder: Path) -> Path:
    """Make `folder` a copy of qwen-small that has the untrained head as one more shard."""
    shutil.copytree(project_root() / "fixtures/qwen-small", folder)
    shutil.copy(drafter_fixture("mtp") / "model.safetensors", folder / "mtp.safetensors")
    index = read_object(folder / INDEX_FILE)
    index["weight_map"] |= dict.fromkeys(read_shards(shards_in(drafter_fixture("mtp"))), "mtp.safetensors")
    write_json(folder / INDEX_FILE, index)
    return folder
