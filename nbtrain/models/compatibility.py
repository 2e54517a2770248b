"""transformers 5 saves some settings under names that version 4 rejects or ignores. An export carries both."""

import json
from pathlib import Path
from typing import Any

from nbtrain.core.files import read_json, write_bytes

READ_BY_VERSION_4 = ("bert", "distilbert", "roberta", "gpt2", "llama", "mistral", "qwen2", "qwen3", "t5", "marian")
"""The families that the tests load in transformers 4.57."""


def make_portable(folder: Path) -> None:
    """For a folder that `save_pretrained` wrote."""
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
