"""nbtrain-export.json: where an export came from and how its check went. The model card is written from it."""

import shutil
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json

RECORD = "nbtrain-export.json"
CARDS = ("README.md", "nbtrain-card.md")
"""The card takes the second name in a folder where the user has a README of their own."""
MANIFEST = ".nbtrain-files"
"""The files that an export wrote, each with a digest of what it wrote there."""
ONNX_FILE, GGUF_FILE, MODELFILE, ADAPTER_FILE = "model.onnx", "model.gguf", "Modelfile", "adapter_config.json"
SOURCE = "source"
"""A subfolder with the configuration of a model whose weights are in another library's format."""
_FORMAT = 1


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / RECORD, {"version": _FORMAT, **record})


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for any other folder, and for an export from before there were records."""
    record: dict[str, Any] = read_json(folder / RECORD, {})
    if record.pop("version", _FORMAT) > _FORMAT:
        raise InputError(f"{folder} was written by a newer nbtrain. Upgrade nbtrain to use it.")
    return record


def descriptions_in(folder: Path) -> set[str]:
    """The files that describe an export, and are no part of its model."""
    return {RECORD, *CARDS} if (folder / RECORD).exists() else set()


def copy_model(source: Path, target: Path) -> None:
    """Without its card, if the source is an export itself."""
    skipped = shutil.ignore_patterns(".*", *descriptions_in(source))
    shutil.copytree(source, target, ignore=skipped, dirs_exist_ok=True)


def format_of(folder: Path) -> str:
    """Of a Hugging Face model, by its files. A folder that holds transformers' weights too counts as that."""
    if not (folder / "config.json").exists():
        for format, name in {"onnx": ONNX_FILE, "gguf": GGUF_FILE, "adapter": ADAPTER_FILE}.items():
            if (folder / name).exists() and (folder / SOURCE).is_dir():
                return format
    return "transformers"
