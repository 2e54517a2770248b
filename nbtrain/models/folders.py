"""What a model's folder holds besides its weights: nbtrain.json for its engine, and the record of an export."""

import json
import shutil
from pathlib import Path
from typing import Any

from nbtrain.core import migrate
from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_bytes, write_json

NOTES = "nbtrain.json"
RECORD = "nbtrain-export.json"
CARDS = ("README.md", "nbtrain-card.md")
"""The card takes the second name in a folder where the user has a README of their own."""
MANIFEST = ".nbtrain-files"
"""The files that an export wrote, each with a digest of what it wrote there."""
ONNX_FILE, GGUF_FILE, MODELFILE, ADAPTER_FILE = "model.onnx", "model.gguf", "Modelfile", "adapter_config.json"
SOURCE = "source"
"""A subfolder with the configuration of a model whose weights are in another library's format."""
_RECORD_FORMAT = 1
READ_BY_VERSION_4 = ("bert", "distilbert", "roberta", "gpt2", "llama", "mistral", "qwen2", "qwen3", "t5", "marian")
"""The families that the tests load in transformers 4.57."""


def write_notes(folder: Path, engine: str, notes: dict[str, Any]) -> None:
    write_json(folder / NOTES, {"format": migrate.NOTES_FORMAT, "engine": engine, **notes})


def read_notes(folder: Path, engine: str) -> dict[str, Any] | None:
    """Return the notes, or None unless that engine wrote the folder."""
    notes: dict[str, Any] | None = read_json(folder / NOTES)
    if notes is None or notes.pop("engine", None) != engine:
        return None
    if (format := notes.pop("format")) > migrate.NOTES_FORMAT:
        raise InputError(f"{folder} was written by a newer nbtrain. Upgrade nbtrain to use it.")
    return migrate.model_notes(engine, notes, format)


def renew_notes(folder: Path) -> None:
    """Write a copied model's notes again, so that they hold nothing that today's would not."""
    if engine := engine_of(folder):
        write_notes(folder, engine, read_notes(folder, engine) or {})


def engine_of(folder: Path) -> str | None:
    engine: str | None = read_json(folder / NOTES, {}).get("engine")
    return engine


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / RECORD, {"version": _RECORD_FORMAT, **record})


def read_record(folder: Path) -> dict[str, Any]:
    """Return an export's record, or nothing for a folder that has none."""
    record: dict[str, Any] = read_json(folder / RECORD, {})
    if record.pop("version", _RECORD_FORMAT) > _RECORD_FORMAT:
        raise InputError(f"{folder} was written by a newer nbtrain. Upgrade nbtrain to use it.")
    return record


def descriptions_in(folder: Path) -> set[str]:
    """Return the files that describe an export, and are no part of its model."""
    return {RECORD, *CARDS} if (folder / RECORD).exists() else set()


def copy_model(source: Path, target: Path) -> None:
    """Copy a model without its card, if the source is an export itself."""
    skipped = shutil.ignore_patterns(".*", *descriptions_in(source))
    shutil.copytree(source, target, ignore=skipped, dirs_exist_ok=True)


def format_of(folder: Path) -> str:
    """Tell the format of a Hugging Face model, by its files.

    A folder that holds transformers' weights too counts as that.
    """
    if not (folder / "config.json").exists():
        for format, name in {"onnx": ONNX_FILE, "gguf": GGUF_FILE, "adapter": ADAPTER_FILE}.items():
            if (folder / name).exists() and (folder / SOURCE).is_dir():
                return format
    return "transformers"


def make_portable(folder: Path) -> None:
    """Let transformers 4 read a folder that `save_pretrained` wrote."""
    for name, mend in {
        "config.json": _config,
        "generation_config.json": _with_cache,
        "tokenizer_config.json": _tokenizer,
    }.items():
        if (settings := read_json(folder / name)) is not None:
            text = json.dumps(mend(settings), indent=2, ensure_ascii=False)
            write_bytes(folder / name, f"{text}\n".encode(), durable=False)


def _config(config: dict[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:  # Models with a set for each kind of layer have no common older form.
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
    return _with_cache(config)


def _with_cache(config: dict[str, Any]) -> dict[str, Any]:
    """Training turns it off, and generating without it takes time that grows with the square of the length."""
    return config | {"use_cache": True} if "use_cache" in config else config


def _tokenizer(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
