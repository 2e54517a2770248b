"""Load and save Hugging Face models and tokenizers, with or without LoRA adapters."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation

from nbtrain.core.errors import listing
from nbtrain.models.tokenizers import explained

ADAPTER = "adapter"

transformers.utils.logging.disable_progress_bar()


def load_model(auto_class: Any, name: str, config: Any, trust_remote_code: bool, *, keep_adapter: bool = False) -> Any:
    """In float32, whatever was saved. `model.new_modules` names the parts that the folder did not provide."""
    adapter = Path(name) / ADAPTER
    base = (
        json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
        if adapter.is_dir()
        else name
    )
    with explained(base):
        model, loaded = auto_class.from_pretrained(
            base,
            config=config,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new_weights = [*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])]
    model.new_modules = sorted({key.rpartition(".")[0] for key in new_weights})
    _fuse_gelu(model)
    if not adapter.is_dir():
        if model.new_modules:
            print(f"Loaded {name}. Newly initialised: {listing(model.new_modules)}.", flush=True)
        return model
    from peft import PeftModel

    model = PeftModel.from_pretrained(model, adapter, is_trainable=keep_adapter)
    return model if keep_adapter else model.merge_and_unload()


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
    else:
        model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


def default_lr(config: Any, *, lora: bool, from_scratch: bool = False) -> float:
    """5e-5 at BERT-base's width. Narrower models need more, and adapters and new weights more still."""
    width = getattr(config, "hidden_size", None) or 768
    return float(f"{min(5e-5 * 768 / width * (8 if lora or from_scratch else 1), 2e-3):.2g}")
