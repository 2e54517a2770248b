"""What `--check` can tell of a Hugging Face model from its configuration, with no weights and no framework."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.files import read_json
from nbtrain.data.labels import label_key
from nbtrain.models.bases import ADAPTER_CONFIG, TOKENIZER_FILES, adapter_in, base_of
from nbtrain.models.revisions import HUB_ADVICE, revision_of, use_the_cache_if_offline
from nbtrain.training.options import RunReference

_HEADS = {
    "CAUSAL_LM": "a causal language model, such as distilbert/distilgpt2",
    "MASKED_LM": "a masked language model, such as distilbert/distilbert-base-uncased",
    "SEQUENCE_CLASSIFICATION": "a model that can classify text",
    "TOKEN_CLASSIFICATION": "a model that can label tokens",
    "IMAGE_CLASSIFICATION": "a model that can classify images, such as facebook/dinov2-small",
    "SCORER": "a causal language model or an encoder",
    "QUESTION_ANSWERING": "a model that can point at an answer, such as distilbert/distilbert-base-cased",
    "IMAGE_TEXT_TO_TEXT": "a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct",
    "SEQ_TO_SEQ_CAUSAL_LM": "an encoder-decoder model, such as google/flan-t5-small",
}
_WEIGHTS = ("*.safetensors", "*.bin", "adapter/*.safetensors")


def saved_model(value: str | None) -> str | None:
    """Return the hub id or the folder that an option stands for. None for a run that has saved nothing yet."""
    if isinstance(value, RunReference):
        return str(value.model) if value.model else None
    return value


def require_head(
    flag: str, value: str | None, head: str, *, trusted: bool, needs_weights: bool = True
) -> dict[str, Any] | None:
    """Refuse a model that transformers could not load with this head. Returns its configuration."""
    if (name := saved_model(value)) is None:
        return None
    config = read_config(flag, name)
    if needs_weights and Path(name).is_dir() and not _has_any(name, _WEIGHTS):
        raise InputError(f"{flag} {value} has no weights. Give a folder made by save_pretrained or run.export.")
    kind, families = config.get("model_type"), _families()
    if not kind and "architecture" in config and "timm_wrapper" in families[head]:
        return config
    if "auto_map" in config and kind not in families["ANY"]:
        if not trusted:
            raise InputError(f"{flag} {value} runs its own Python code. If you trust it, add --trust-remote-code.")
        return config
    # transformers would build BERT as a "causal" model that sees the token it is to predict.
    sees_ahead = head == "CAUSAL_LM" and kind in families["MASKED_LM"] and not config.get("is_decoder")
    if kind and kind not in families["ANY"]:
        raise InputError(f"{flag} {value} is a {kind} model, which this transformers does not know. Upgrade it.")
    if (kind or "architecture" in config) and (kind not in families[head] or sees_ahead) and "auto_map" not in config:
        raise InputError(f"{flag} {value} is a {kind or 'timm'} model, and this needs {_HEADS[head]}.")
    return config


def require_tokenizer(flag: str, value: str | None) -> None:
    if (name := saved_model(value)) is None:
        return
    if not Path(name).is_dir():
        _hub_file(flag, name, ("config.json", "tokenizer_config.json", "tokenizer.json", ADAPTER_CONFIG))
    elif _has_any(name, TOKENIZER_FILES):
        return
    elif adapter := adapter_in(name):
        require_tokenizer(flag, base_of(adapter).name)
    else:
        raise InputError(f"{value} has no tokenizer files. Say where they are with --tokenizer.")


def require_trainable(name: str, config: Mapping[str, Any], *, has_lora: bool) -> None:
    """Refuse a checkpoint whose quantisation stands in the way."""
    if not (packed := config.get("quantization_config")):
        return
    if (method := packed.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise InputError(
            f"{name} is quantised with {method}, which cannot be trained. Give the model that it was made from, and "
            "add --quantize 4bit to keep it small."
        )
    if not has_lora:
        raise InputError(f"{name} is quantised, so only adapters can be trained on it. Add --lora 16.")


def require_timm_model(flag: str, name: str) -> None:
    """`name` is a hub id or a folder."""
    if "architecture" not in (config := read_config(flag, name)):
        raise InputError(f"{flag} {name} is a {config.get('model_type', 'different')} model, and must be a timm model.")


def label_number(labels: Mapping[Any, Any], wanted: str | None, name: str) -> int:
    """Return the number of the label that --reward-label names in a classifier's `id2label`, or else the last."""
    names = [str(labels[number]) for number in sorted(labels, key=int)]
    if wanted and label_key(wanted) not in map(label_key, names):
        raise InputError(
            f"--reward-label {wanted} is not a label of {name}.{did_you_mean(wanted, names)} It has {listing(names)}."
        )
    return list(map(label_key, names)).index(label_key(wanted)) if wanted else len(names) - 1


def _has_any(folder: str, patterns: tuple[str, ...]) -> bool:
    return any(any(Path(folder).glob(pattern)) for pattern in patterns)


def read_config(flag: str, name: str) -> dict[str, Any]:
    """Return the configuration as it is on disk. An adapter's is its base's, unless it has its own."""
    files = ("config.json", ADAPTER_CONFIG)
    path = Path(name, "config.json") if Path(name).is_dir() else _hub_file(flag, name, files).with_name("config.json")
    if not path.exists() and (adapter := adapter_in(str(path.parent))):
        return read_config(flag, base_of(adapter).name)
    try:
        return dict(read_json(path))
    except (ValueError, TypeError):
        raise InputError(
            f"{flag} {name} has no readable config.json. Give a folder made by save_pretrained or run.export."
        ) from None


def _hub_file(flag: str, name: str, files: tuple[str, ...]) -> Path:
    """Return the first of these that the model has."""
    import huggingface_hub

    revision = revision_of(name)
    with suppress(ValueError):  # It is no name of a model, which the download will say.
        for file in files:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str):
                return Path(cached)
    # In a helper, since finding the hub unreachable turns its client off for the rest of the process.
    return Path(helper_process.call(f"{__name__}:download", flag, name, files, revision))


def download(flag: str, name: str, files: tuple[str, ...], revision: str | None) -> str:
    import huggingface_hub

    use_the_cache_if_offline()
    reason = ""
    for file in files:
        try:
            return str(huggingface_hub.hf_hub_download(name, file, revision=revision))
        except Exception as error:  # The hub's client raises many unrelated types.
            reason = reason or str(error).strip().partition("\n")[0]
    raise InputError(f"{flag} {name} could not be loaded. {HUB_ADVICE}\n{reason}")


@cache
def _families() -> dict[str, set[str]]:
    families: dict[str, set[str]] = helper_process.call(f"{__name__}:list_families", without=("torch", "torchvision"))
    return families


def list_families() -> dict[str, set[str]]:
    """Return the model types that have each head."""
    # By import_module, since without torch the package gives a placeholder in the module's place.
    names = vars(import_module("transformers.models.auto.modeling_auto"))
    known = {head: set(names[f"MODEL_FOR_{head}_MAPPING_NAMES"]) for head in _HEADS if head != "SCORER"}
    scorers = known["CAUSAL_LM"] | known["TOKEN_CLASSIFICATION"]
    return known | {"SCORER": scorers, "ANY": set(names["CONFIG_MAPPING_NAMES"])}
