"""Write an actor or reward model in each format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.engines.rlhf.predict import open_predictor
from nbtrain.models.exports.choices import Choice
from nbtrain.models.exports.writing import write_adapter, write_source, write_transformers


def export(source: str, settings: Mapping[str, Any], folder: Path, choice: Choice) -> list[str]:
    """Returns what the user must know about the result."""
    predictor: Any = open_predictor(source, "cpu", settings)
    model, dialogue, notes = predictor.model, predictor.dialogue, []
    tokenizer = dialogue.tokenizer
    if choice.format == "transformers":
        write_transformers(model, tokenizer, folder, choice.dtype)
    elif choice.format == "adapter":
        notes = write_adapter(model, tokenizer, folder, choice.dtype)
    else:
        from nbtrain.models.exports.gguf_model import write_gguf

        write_source(model, tokenizer, folder)
        notes = write_gguf(model, tokenizer, folder, choice, is_chat=not dialogue.plain, stop=dialogue.stop_text)
    dialogue.save(folder, predictor.role)
    return notes
