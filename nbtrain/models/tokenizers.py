"""Load a Hugging Face model's configuration and tokenizer. This needs no torch, so a check can do it quickly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer

from nbtrain.core.errors import InputError
from nbtrain.models.network import HUB_ADVICE, use_the_cache_if_offline
from nbtrain.models.revisions import revision_of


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
        if "trust_remote_code" in str(error):
            advice = "It runs its own Python code. If you trust its publisher, add --trust-remote-code."
        elif Path(name).is_dir():
            advice = "Give a folder made by save_pretrained or run.export."
        else:
            advice = HUB_ADVICE
        raise InputError(f"The model {name} could not be loaded. {advice}\n{reason}") from error
    finally:
        transformers.utils.logging.set_verbosity(verbosity)


def load_config(name: str, trust_remote_code: bool) -> Any:
    with explained(name):
        return AutoConfig.from_pretrained(name, revision=revision_of(name), trust_remote_code=trust_remote_code)


def load_tokenizer(name: str, trust_remote_code: bool, **settings: Any) -> Any:
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision_of(name), trust_remote_code=trust_remote_code, **settings
        )
    # With no tokenizer files, transformers returns one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer files. Say where they are with --tokenizer.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def length_limit(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model can take."""
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return min(tokenizer.model_max_length, 1 << 20)
    # RoBERTa's family numbers its positions from just after the padding id.
    return int(positions - 2 if positions % 64 == 2 else positions)
