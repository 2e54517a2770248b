"""What the exporters of Hugging Face language models share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.engines.exporter import Call, Exporter
from nbtrain.models.bases import adapter_in
from nbtrain.models.exports.choices import GGUF_FAMILIES, NO_ADAPTER, PRECISIONS, Choice, checked_choice, gguf_refusal
from nbtrain.models.exports.record import SOURCE, format_of

GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 24}
"""How a check decodes. Runtimes count repeats differently, so that is off."""


def menu_of(formats: Sequence[str], options: Mapping[str, Any]) -> dict[str, Mapping[str, tuple[str, ...]]]:
    has_adapter = options.get("lora") or options.get("quantize")
    return {name: PRECISIONS[name] for name in formats if name != "adapter" or has_adapter}


class PretrainedExporter(Exporter):
    formats: Sequence[str]
    kind: str
    """For messages, such as "A reward model"."""

    @property
    def is_trusted(self) -> bool:
        return bool(self.settings.get("trust_remote_code"))

    @property
    def config(self) -> dict[str, Any]:
        return dict(
            read_json(Path(self.model, "config.json")) or read_json(Path(self.model, SOURCE, "config.json"), {})
        )

    def choose(self, format: str | None = None, dtype: Any = None, quantization: str | None = None) -> dict[str, Any]:
        choice = checked_choice(format, dtype, quantization, self.formats, self.kind)
        if (own := format_of(Path(self.model))) in ("onnx", "gguf"):
            raise InputError(f"An export in {own} cannot be converted. Export the run, or its transformers export.")
        if choice.format == "adapter" and not adapter_in(self.model):
            raise InputError(NO_ADAPTER)
        if choice.format == "gguf" and (family := self.config.get("model_type")) not in GGUF_FAMILIES:
            raise gguf_refusal(f"it is of the family {family}")
        return choice._asdict()

    def write(self, call: Call, folder: Path, choice: Mapping[str, Any]) -> list[str]:
        """From a model of its own on the CPU, so that a GPU need not have room for merging."""
        writer = f"nbtrain.engines.{self.engine}.exporting:export"
        return list(call("function", writer, self.model, self.settings, folder, Choice(**choice)))
