"""A class for each format: what it offers, which models it refuses, and how it is written.

The kernel imports this, so each writer imports its frameworks only when it runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from nbtrain.core.errors import InputError, listing, require_package
from nbtrain.core.files import read_json, write_json
from nbtrain.export.formats.gguf_runtimes import GGUF_FAMILIES, gguf_refusal
from nbtrain.export.usage import QUANTIZATION_FILE
from nbtrain.models.bases import adapter_in
from nbtrain.models.folders import ADAPTER_FILE, SOURCE, make_portable

DTYPES = ("float32", "bfloat16", "float16")

_SHORT = {"fp32": "float32", "f32": "float32", "bf16": "bfloat16", "fp16": "float16", "f16": "float16"}

NO_ADAPTER = (
    'This model holds no adapter, since it was trained without --lora or was saved merged. Use format="transformers".'
)
_QUANTIZATION = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


@dataclass(frozen=True)
class Loaded:
    """A model as its predictor hands it to a format."""

    model: Any
    tokenizer: Any
    is_chat: bool = False
    stop: str | None = None
    """The text that ends a reply, where no token does."""
    max_length: int = 512
    onnx_outputs: Callable[[Any, Any], dict[str, Any]] | None = None
    """Makes the graph's named outputs of the model's output and the attention mask."""
    onnx_inputs: Mapping[str, Any] = field(default_factory=dict)
    """Three rows of each input that the graph takes besides any tokens."""
    around: Callable[[Any], Any] = lambda model: model
    """Adds the layers that are kept beside the model."""


class Format(ABC):
    name: ClassVar[str]
    precisions: ClassVar[Mapping[str, tuple[str, ...]]] = {"dtype": DTYPES}
    """The values of `dtype` and of `quantization`. The first dtype is the default."""
    packages: ClassVar[tuple[str, ...]] = ()

    def choice(self, dtype: Any, quantization: Any) -> dict[str, Any]:
        """Check the keywords of `export`, and fill in the default."""
        given = {"dtype": dtype_name(dtype), "quantization": quantization and str(quantization).lower()}
        for keyword, value in given.items():
            if value and value not in (known := self.precisions.get(keyword, ())):
                advice = f"It takes {listing(known)}." if known else f"Leave {keyword} out."
                raise InputError(f"The format {self.name} has no {keyword} {value}. {advice}")
        for package in self.packages:
            require_package(package, f"The format {self.name}", self.name)
        return {"format": self.name} | given | {"dtype": given["dtype"] or self.precisions["dtype"][0]}

    def require_fitting(self, model: str, config: Mapping[str, Any]) -> None:  # noqa: B027 - most take any model
        """Refuse a model that has no such form."""

    @abstractmethod
    def write(self, loaded: Loaded, folder: Path, dtype: str, quantization: str | None) -> list[str]:
        """Write the model, and return what the user must know about the result."""


class Transformers(Format):
    name = "transformers"

    def write(self, loaded: Loaded, folder: Path, dtype: str, quantization: str | None) -> list[str]:
        import torch

        from nbtrain.models.saving import save_model

        save_model(loaded.model, loaded.tokenizer, folder, dtype=getattr(torch, dtype))
        make_portable(folder)
        return []


class PeftAdapter(Format):
    """One adapter for all the stages."""

    name = "adapter"

    def require_fitting(self, model: str, config: Mapping[str, Any]) -> None:
        if not adapter_in(model):
            raise InputError(NO_ADAPTER)

    def write(self, loaded: Loaded, folder: Path, dtype: str, quantization: str | None) -> list[str]:
        import torch

        from nbtrain.models.lora import Adapter, adapter_of

        model = loaded.model
        if not getattr(model, "earlier", None):
            raise InputError(NO_ADAPTER)
        kind = getattr(torch, dtype)
        adapter = adapter_of(model)
        whole = {name: tensor.to(kind) for name, tensor in adapter.whole.items()}
        pairs = {name: (down.to(kind), up.to(kind)) for name, (down, up) in adapter.pairs.items()}
        Adapter(pairs, whole).write(folder, model.base)
        model.base.record(folder)
        write_json(folder / ADAPTER_FILE, read_json(folder / ADAPTER_FILE) | _for_peft(model))
        _write_source(loaded, folder)
        notes = []
        if model.base.quantize:
            used = model.config.quantization_config.to_dict()
            settings = {name: used[name] for name in (*_QUANTIZATION, "llm_int8_skip_modules") if used[name]}
            write_json(folder / SOURCE / QUANTIZATION_FILE, settings)
            notes.append(
                f"It was trained over its base in {model.base.quantize}. Load the base so, as the card's code does."
            )
        return notes


class Onnx(Format):
    name = "onnx"
    precisions: ClassVar = {"dtype": ("float32",), "quantization": ("int8",)}
    packages = ("onnx", "onnxscript", "onnxruntime")

    def write(self, loaded: Loaded, folder: Path, dtype: str, quantization: str | None) -> list[str]:
        from nbtrain.export.formats.onnx import write_onnx
        from nbtrain.models.saving import merged_copy

        assert loaded.onnx_outputs
        _write_source(loaded, folder)
        model, int8 = loaded.around(merged_copy(loaded.model)), bool(quantization)
        write_onnx(model, loaded.tokenizer, folder, loaded.onnx_inputs, loaded.onnx_outputs, loaded.max_length, int8)
        return []


class Gguf(Format):
    name = "gguf"
    precisions: ClassVar = {"dtype": ("float16", "float32"), "quantization": ("q8_0",)}
    packages = ("gguf",)

    def choice(self, dtype: Any, quantization: Any) -> dict[str, Any]:
        if dtype_name(quantization) == "float16":  # llama.cpp lists f16 among its quantisations.
            dtype, quantization = "float16", None
        try:
            return super().choice(dtype, quantization)
        except InputError as error:
            raise InputError(
                f"{error} llama-quantize makes the others from an f16 export." if quantization else str(error)
            ) from None

    def require_fitting(self, model: str, config: Mapping[str, Any]) -> None:
        if (family := config.get("model_type")) not in GGUF_FAMILIES:
            raise gguf_refusal(f"it is of the family {family}")

    def write(self, loaded: Loaded, folder: Path, dtype: str, quantization: str | None) -> list[str]:
        from nbtrain.export.formats.gguf import write_gguf

        _write_source(loaded, folder)
        return write_gguf(
            loaded.model, loaded.tokenizer, folder, quantization or dtype, is_chat=loaded.is_chat, stop=loaded.stop
        )


FORMATS: dict[str, Format] = {kind.name: kind() for kind in (Transformers, PeftAdapter, Onnx, Gguf)}


def dtype_name(dtype: Any) -> str | None:
    """Return the full name of a torch.dtype, or of one that is given by name."""
    name = str(dtype).lower().removeprefix("torch.")
    return None if dtype is None else _SHORT.get(name, name)


def _write_source(loaded: Loaded, folder: Path) -> None:
    """Write what goes with weights in another format. A config.json at the top would promise transformers its own."""
    from nbtrain.models.saving import GENERATION_CONFIG, plain_config

    model, tokenizer = loaded.model, loaded.tokenizer
    plain_config(model).save_pretrained(folder / SOURCE)
    tokenizer.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG, use_diff=True)
    for place in (folder, folder / SOURCE):
        make_portable(place)


def _for_peft(model: Any) -> dict[str, Any]:
    """Return what peft's Auto classes and servers such as vLLM go by."""
    from transformers.pytorch_utils import Conv1D

    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    is_transposed = any(isinstance(model.get_submodule(name), Conv1D) for name in model.earlier.pairs)
    return {
        "task_type": "CAUSAL_LM" if is_causal else "SEQ_2_SEQ_LM" if model.can_generate() else None,
        "auto_mapping": {"base_model_class": type(model).__name__, "parent_library": type(model).__module__},
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
