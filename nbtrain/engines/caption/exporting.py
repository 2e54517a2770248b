"""Write a tuned vision-language model for transformers or for peft."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.engines.caption.model.pretrained import PretrainedCaptioner
from nbtrain.models.exports.choices import Choice
from nbtrain.models.exports.writing import write_adapter, write_transformers


def export(source: str, settings: Mapping[str, Any], folder: Path, choice: Choice) -> list[str]:
    """Returns what the user must know about the result."""
    captioner = PretrainedCaptioner.load(source, "cpu", settings.get("trust_remote_code", False))
    write = write_adapter if choice.format == "adapter" else write_transformers
    notes = write(captioner.model, captioner.prompter.processor, folder, choice.dtype)
    captioner.spec.save(folder)
    return notes or []
