"""LoRA adapters: those that train through peft, and finished ones as plain tensors in its format."""

import math
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.files import read_json, write_json
from nbtrain.models.bases import ADAPTER_CONFIG, Base
from nbtrain.models.frozen import LINEAR, is_quantised
from nbtrain.training.sharding import gathered
from nbtrain.training.torch_options import PretrainedOptions

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_VARIANTS = ("use_dora", "lora_bias", "target_parameters", "layer_replication", "alora_invocation_tokens")


@dataclass
class Adapter:
    pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """For each linear layer `down` and `up`, scaled so that its matrix gains up @ down."""
    whole: dict[str, torch.Tensor] = field(default_factory=dict)
    """Parameters that take the place of the base's, such as a new head."""

    def __bool__(self) -> bool:
        return bool(self.pairs or self.whole)

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        config, adapter = read_json(folder / ADAPTER_CONFIG), cls()
        path, pickled = folder / _WEIGHTS, folder / "adapter_model.bin"
        if not path.exists() and not pickled.exists():
            raise InputError(f"{folder} has an {ADAPTER_CONFIG} and no {_WEIGHTS}. Copy the whole adapter's folder.")
        saved = load_file(path) if path.exists() else torch.load(pickled, map_location="cpu", weights_only=True)
        tensors = {name.removeprefix(_PREFIX).replace(".base_layer", ""): one.float() for name, one in saved.items()}
        for name, tensor in tensors.items():
            layer, _, part = name.partition(".lora_")
            if part == "A.weight":
                alpha = next(
                    (
                        value
                        for key, value in (config.get("alpha_pattern") or {}).items()
                        if re.fullmatch(rf"(.*\.)?({key})", layer)
                    ),
                    config.get("lora_alpha", 8),
                )
                scale = alpha / (math.sqrt(len(tensor)) if config.get("use_rslora") else len(tensor))
                adapter.pairs[layer] = tensor, tensors[f"{layer}.lora_B.weight"] * scale
            elif part != "B.weight":
                adapter.whole[name] = tensor
        changes_base = config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal")
        has_others = any(".lora_" in name or "token_adapter" in name for name in adapter.whole)
        if config.get("peft_type") != "LORA" or any(map(config.get, _VARIANTS)) or changes_base or has_others:
            raise InputError(
                f"{folder} is not a plain LoRA adapter of linear layers. Merge it into its base with peft's "
                "merge_and_unload, save that with save_pretrained, and give that folder."
            )
        return adapter

    def write(self, folder: Path, base: Base) -> None:
        """Write it as one adapter that peft loads over the base."""
        rank = max((len(down) for down, _ in self.pairs.values()), default=1)
        tensors = dict(self.whole)
        for name, (down, up) in self.pairs.items():
            tensors[f"{name}.lora_A.weight"] = functional.pad(down, (0, 0, 0, rank - len(down)))
            tensors[f"{name}.lora_B.weight"] = functional.pad(up, (0, rank - len(down)))
        folder.mkdir(parents=True, exist_ok=True)
        copies = {_PREFIX + name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, folder / _WEIGHTS, {"format": "pt"})
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": rank,
            "lora_alpha": rank,
            "target_modules": sorted(self.pairs),
            "modules_to_save": sorted({name.rpartition(".")[0] for name in self.whole}) or None,
        }
        write_json(folder / ADAPTER_CONFIG, config)

    def then(self, later: "Adapter") -> "Adapter":
        """Return both adapters in one. A sum of low-rank updates is one update whose rank is the sum of theirs."""
        pairs = {name: pair for name, pair in self.pairs.items() if f"{name}.weight" not in later.whole}
        for name, (down, up) in later.pairs.items():
            before = pairs.get(name)
            pairs[name] = (torch.cat([before[0], down]), torch.cat([before[1], up], dim=1)) if before else (down, up)
        return Adapter(pairs, self.whole | later.whole)

    def for_model(self, model: Any, source: str) -> "Adapter":
        """Return the adapter under this model's names, without the parts of another task's head."""
        modules, parameters = dict(model.named_modules()), dict(model.named_parameters(remove_duplicate=False))
        body = "" if model.base_model is model else f"{model.base_model_prefix}."

        def renamed(name: str, known: dict[str, Any]) -> str | None:
            rest = name.partition(".")[2]
            return next((one for one in (name, body + name, body + rest) if one in known), None)

        pairs = {renamed(name, modules) or name: pair for name, pair in self.pairs.items()}
        fitting = {name: pair for name, pair in pairs.items() if _fits(modules.get(name), *pair)}
        if lost := [name for name in pairs if name not in fitting and re.search(r"\.\d+\.", name)]:
            raise InputError(
                f"The adapter {source} changes {listing(lost, 2)}, which its base does not have in that shape. "
                f"Check base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        whole = {found: tensor for name, tensor in self.whole.items() if (found := renamed(name, parameters))}
        return Adapter(fitting, {name: one for name, one in whole.items() if one.shape == _shape(parameters[name])})

    @torch.no_grad()
    def apply(self, model: Any, *, may_merge: bool = True) -> None:
        """Merge it into float32 weights. It runs beside narrower ones, in which merging would round it away.

        Without `may_merge`, no weight is changed in place, since another model rests on them too.
        """
        head = model.get_output_embeddings()
        if self._unties(model):
            head.weight = torch.nn.Parameter(head.weight.clone())
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        for name, tensor in self.whole.items():
            with gathered(weight := model.get_parameter(name)):
                weight.data = weight.data if may_merge else weight.data.clone()
                weight.copy_(tensor)
        for name, (down, up) in self.pairs.items():
            layer = model.get_submodule(name)
            down, up = down.to(layer.weight.device), up.to(layer.weight.device)
            if layer is head or (may_merge and layer.weight.dtype == torch.float32 and not is_quantised(layer)):
                with gathered(layer.weight):
                    if layer is head:  # The chunked loss reads its matrix without calling it.
                        layer.weight.data = layer.weight.data.to(torch.float32, copy=not may_merge)
                    (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).addmm_(up, down)
            else:
                layer.register_buffer("update_down", down, persistent=False)
                layer.register_buffer("update_up", up, persistent=False)
                layer.register_forward_hook(_with_update)

    def _unties(self, model: Any) -> bool:
        """Say whether it changes the embedding and the vocabulary layer differently, though the base has one matrix."""
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        if tables[1] is None or tables[0].weight is not tables[1].weight:
            return False
        names = {module: name for name, module in model.named_modules()}
        given = [self.whole.get(f"{names[table]}.weight") for table in tables]
        known = [tensor for tensor in given if tensor is not None]
        return names[tables[1]] in self.pairs or len(known) == 1 or (len(known) == 2 and not torch.equal(*known))


def update_of(layer: Any) -> torch.Tensor | None:
    """Return what runs beside this layer's matrix, as outputs x inputs."""
    return layer.update_up.float() @ layer.update_down.float() if hasattr(layer, "update_up") else None


def _with_update(layer: Any, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> torch.Tensor:
    narrowed = functional.linear(inputs[0].to(layer.update_down.dtype), layer.update_down)
    return outputs + functional.linear(narrowed, layer.update_up).to(outputs.dtype)


def _shape(weight: Any) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def _fits(layer: Any, down: torch.Tensor, up: torch.Tensor) -> bool:
    if not isinstance(layer, LINEAR):
        return False
    sizes = (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
    return sizes == (down.shape[1], up.shape[0])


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
    """Return all that tells a loaded model from its base, with its heads as they are now. `also` names more modules."""
    own = ((module, model.get_submodule(module).named_parameters(recurse=False)) for module in also or ())
    whole = {}
    for name in [*model.earlier.whole, *(f"{module}.{name}" for module, named in own for name, _ in named)]:
        with gathered(weight := model.get_parameter(name)):
            whole[name] = weight.detach().to("cpu", copy=True).float()
    return Adapter(model.earlier.pairs).then(Adapter(whole=whole))


def has_adapter(model: Any) -> bool:
    return type(model).__name__.startswith("PeftModel")


def without_wrapper(model: Any) -> Any:
    """Return the transformers model inside a PEFT one, adapters still active."""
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
