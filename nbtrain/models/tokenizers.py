"""Load a Hugging Face model's configuration and tokenizer. This needs no torch, so a check can do it quickly."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.models.bases import ADAPTER_CONFIG, TOKENIZER_FILES, adapter_in, base_of
from nbtrain.models.folders import SOURCE, format_of
from nbtrain.models.revisions import HUB_ADVICE, revision_of, use_the_cache_if_offline

_GENERATION_CONFIG = "generation_config.json"
_MAY_BE_MISSING = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


@contextmanager
def explained(name: str) -> Iterator[None]:
    if not Path(name).is_dir():
        use_the_cache_if_offline()
    # A new head on a pretrained body is what fine-tuning is, and needs no page of warnings.
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().split("\n")[0]
        if "trust_remote_code" in str(error) and re.search("custom code|configuration file", str(error)):
            advice = "It runs its own Python code. If you trust its publisher, add --trust-remote-code."
        elif Path(name).is_dir():
            advice = "Give a folder made by save_pretrained or run.export."
        else:
            advice = HUB_ADVICE
        raise InputError(f"The model {name} could not be loaded. {advice}\n{reason}") from error
    finally:
        transformers.utils.logging.set_verbosity(verbosity)


def on_disk_if_adapter(name: str) -> str:
    """Return the folder of a hub model that is only an adapter, fetched. Any other name stays as it is."""
    if Path(name).is_dir():
        return name
    use_the_cache_if_offline()
    ask = {"revision": revision_of(name), "_raise_exceptions_for_missing_entries": False}
    with suppress(OSError, ValueError):  # Loading it will fail too, and explain.
        is_known = isinstance(
            huggingface_hub.try_to_load_from_cache(name, "config.json", revision=ask["revision"]), str
        )
        if not is_known and not cached_file(name, "config.json", **ask) and cached_file(name, ADAPTER_CONFIG, **ask):
            return str(huggingface_hub.snapshot_download(name, revision=ask["revision"], ignore_patterns=["*/*"]))
    return name


def holding(name: str, *patterns: str) -> tuple[str, str | None]:
    """Return where such files are, with the revision. An adapter may leave them to its base."""
    folder = on_disk_if_adapter(name)
    if (adapter := adapter_in(folder)) and not any(any(Path(folder).glob(pattern)) for pattern in patterns):
        base = base_of(adapter)
        return base.name, base.revision
    return folder, revision_of(folder)


def load_config(name: str, trust_remote_code: bool) -> Any:
    is_converted = format_of(Path(name)) != "transformers"
    name, revision = (str(Path(name, SOURCE)), None) if is_converted else holding(name, "config.json")
    with explained(name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)


def load_tokenizer(name: str, trust_remote_code: bool, **settings: Any) -> Any:
    name, revision = holding(name, *TOKENIZER_FILES)
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code, **settings
        )
    # With no tokenizer files, transformers returns one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer files. Say where they are with --tokenizer.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def load_image_processor(name: str, trust_remote_code: bool) -> Any:
    name, revision = holding(name, "preprocessor_config.json")
    with explained(name):
        return transformers.AutoImageProcessor.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )


def end_ids_of(name: str, trust_remote_code: bool) -> list[int]:
    """Return the tokens at which the model stops generating, by its own files."""
    folder, revision = holding(name, _GENERATION_CONFIG)
    with explained(folder):
        path = cached_file(folder, _GENERATION_CONFIG, revision=revision, **_MAY_BE_MISSING)
    ends = read_json(Path(path)).get("eos_token_id") if path else None
    ends = getattr(load_config(name, trust_remote_code), "eos_token_id", None) if ends is None else ends
    return [ends] if isinstance(ends, int) else list(ends or ())


def length_limit(config: Any, tokenizer: Any) -> int:
    """Return the most tokens that the model can take."""
    text = config if config.is_encoder_decoder else config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if not positions or positions < 0:
        return min(tokenizer.model_max_length, 1 << 20)
    # RoBERTa's family numbers its positions from just after the padding id.
    return int(positions - 2 if positions % 64 == 2 else positions)
