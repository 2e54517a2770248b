"""Adapters that train, through peft."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.models.adapters import Adapter
from nbtrain.models.frozen import LINEAR
from nbtrain.training.sharding import gathered
from nbtrain.training.torch_options import PretrainedOptions


def add_lora(model: Any, options: PretrainedOptions, spared: Collection[Any] = ()) -> Any:
    """Adapt the body's linear layers. A task head trains in full; a vocabulary layer, often tied, not at all.

    Nor do the `spared` modules.
    """
    from peft import LoraConfig, get_peft_model

    assert options.lora
    layers = {
        name: module for name, module in model.named_modules() if isinstance(module, LINEAR) and module not in spared
    }
    in_body = {id(module) for module in model.base_model.modules()}
    has_vocabulary_head = model.get_output_embeddings() is not None
    in_full = [
        name
        for name, module in layers.items()
        if module is not model.get_output_embeddings()
        and (name in model.new_modules or not (id(module) in in_body or has_vocabulary_head))
    ]
    in_body.discard(id(model.get_output_embeddings()))  # T5 is its own body.
    adaptable = [name for name, module in layers.items() if id(module) in in_body and name not in in_full]
    adapted = _targets(adaptable, options.lora_targets)
    # What is new and does not train could not be had from the base again.
    model.earlier = adapter_of(model, also=[name for name in model.new_modules if name not in in_full])
    config = LoraConfig(
        r=options.lora,
        lora_alpha=options.lora_alpha or 2 * options.lora,
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=adapted,
        modules_to_save=in_full or None,
        fan_in_fan_out=isinstance(layers[adapted[0]], Conv1D),
    )
    with _without_outdated_torchao():
        return get_peft_model(model, config)


def resume_lora(model: Any, adapter: Path) -> Any:
    from peft import PeftModel

    with _without_outdated_torchao():
        return PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device=str(model.device))


def _targets(adaptable: list[str], wanted: list[str] | None) -> list[str]:
    """As in peft, a target is the end of a layer's name."""
    if not wanted or wanted == ["all-linear"]:
        return adaptable
    found = {target: [name for name in adaptable if f".{name}".endswith(f".{target.strip()}")] for target in wanted}
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in adaptable))
    for target, names in found.items():
        if not names:
            raise InputError(
                f"--lora-targets {target} is no linear layer of this model's body.{did_you_mean(target, known)} "
                f"It has {listing(known, 20)}."
            )
    return [name for name in adaptable if any(name in names for names in found.values())]


def adapter_of(model: Any, also: list[str] | None = None) -> Adapter:
    """All that tells a loaded model from its base, with its heads as they are now. `also` names more modules."""
    own = ((module, model.get_submodule(module).named_parameters(recurse=False)) for module in also or ())
    whole = {}
    for name in [*model.earlier.whole, *(f"{module}.{name}" for module, named in own for name, _ in named)]:
        with gathered(weight := model.get_parameter(name)):
            whole[name] = weight.detach().to("cpu", copy=True).float()
    return Adapter(model.earlier.pairs).then(Adapter(whole=whole))


def has_adapter(model: Any) -> bool:
    return type(model).__name__.startswith("PeftModel")


def without_wrapper(model: Any) -> Any:
    """The transformers model inside a PEFT one, adapters still active."""
    return model.get_base_model() if has_adapter(model) else model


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
