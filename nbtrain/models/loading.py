"""Load and save Hugging Face models and tokenizers, with or without LoRA adapters."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation

from nbtrain.core.errors import listing
from nbtrain.core.files import read_json, write_json
from nbtrain.models.revisions import revision_of
from nbtrain.models.tokenizers import explained

ADAPTER = "adapter"
_BASE = "base.json"

transformers.utils.logging.disable_progress_bar()


def load_model(auto_class: Any, name: str, config: Any, trust_remote_code: bool, *, keep_adapter: bool = False) -> Any:
    """In float32, whatever was saved. `model.new_modules` names the parts that the folder did not provide."""
    adapter = Path(name) / ADAPTER
    base, revision = _base_of(adapter) if adapter.is_dir() else (name, None)
    revision = revision or revision_of(base)
    with explained(base):
        model, loaded = auto_class.from_pretrained(
            base,
            revision=revision,
            config=config,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model.loaded_from = (base, revision)
    new_weights = [*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])]
    model.new_modules = sorted({key.rpartition(".")[0] for key in new_weights})
    _fuse_gelu(model)
    if not adapter.is_dir():
        if model.new_modules:
            print(f"Loaded {name}. Newly initialised: {listing(model.new_modules)}.", flush=True)
        return model
    from peft import PeftModel

    with _without_outdated_torchao():
        model = PeftModel.from_pretrained(model, adapter, is_trainable=keep_adapter)
    return model if keep_adapter else model.merge_and_unload()


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """The model under an adapter, and its revision. A folder may have moved together with the adapter."""
    kept = read_json(adapter / _BASE, {})
    if "relative" in kept and Path(beside := os.path.normpath(adapter / kept["relative"]), "config.json").exists():
        return beside, None
    return kept.get("name") or read_json(adapter / "adapter_config.json")["base_model_name_or_path"], kept.get(
        "revision"
    )


@contextmanager
def _without_outdated_torchao() -> Iterator[None]:
    """peft adapts nothing at all beside an old torchao, such as Colab has, though plain layers do not need it."""
    from peft.import_utils import is_torchao_available

    try:
        is_torchao_available()
        is_outdated = False
    except ImportError:
        is_outdated = True
    before = {name: module for name, module in sys.modules.items() if name == "torchao"}
    if is_outdated:
        sys.modules["torchao"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_outdated:
            del sys.modules["torchao"]
            sys.modules.update(before)


def _fuse_gelu(model: Any) -> None:
    """GPT-2 spells its activation out in eight operations. torch has the same formula in one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))


def fit_vocabulary(model: Any, tokenizer: Any) -> None:
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))


def add_lora(model: Any, rank: int) -> Any:
    """Adapt the body's linear layers. A task head trains in full; a vocabulary layer, often tied, not at all."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    layers = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    in_body = {id(module) for module in model.base_model.modules()}
    has_vocabulary_head = model.get_output_embeddings() is not None
    in_full = [
        name
        for name, module in layers.items()
        if module is not model.get_output_embeddings()
        and (name in model.new_modules or not (id(module) in in_body or has_vocabulary_head))
    ]
    adapted = [name for name, module in layers.items() if id(module) in in_body and name not in in_full]
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=adapted,
        modules_to_save=in_full or None,
        fan_in_fan_out=isinstance(layers[adapted[0]], Conv1D),
    )
    with _without_outdated_torchao():
        return get_peft_model(model, config)


def has_adapter(model: Any) -> bool:
    return type(model).__name__.startswith("PeftModel")


def without_wrapper(model: Any) -> Any:
    """The transformers model inside a PEFT one, adapters still active."""
    return model.get_base_model() if has_adapter(model) else model


def save_model(model: Any, tokenizer: Any, folder: Path, weights: dict[str, Any] | None = None) -> None:
    """`weights` are the gathered ones, where the model holds only shards."""
    if has_adapter(model):
        model.save_pretrained(folder / ADAPTER, state_dict=weights, save_embedding_layers=False)
        model.config.save_pretrained(folder)
        base, revision = getattr(without_wrapper(model), "loaded_from", (model.name_or_path, None))
        relative = {"relative": os.path.relpath(base, folder / ADAPTER)} if Path(base).is_absolute() else {}
        write_json(folder / ADAPTER / _BASE, {"name": base, "revision": revision} | relative)
    else:
        model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


def default_lr(config: Any, *, lora: bool, from_scratch: bool = False) -> float:
    """5e-5 at BERT-base's width. Narrower models need more, and adapters and new weights more still."""
    width = getattr(config, "hidden_size", None) or 768
    return float(f"{min(5e-5 * 768 / width * (8 if lora or from_scratch else 1), 2e-3):.2g}")
