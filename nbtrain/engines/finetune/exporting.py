"""Write a fine-tuned model in each format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nbtrain.engines.finetune.model.embed import pooled
from nbtrain.engines.finetune.model.loading import open_task
from nbtrain.engines.finetune.model.regress import Regress
from nbtrain.engines.finetune.model.task import Task
from nbtrain.models.exports.choices import Choice
from nbtrain.models.exports.writing import write_adapter, write_source, write_transformers
from nbtrain.models.saving import merged_copy


def export(source: str, settings: Mapping[str, Any], folder: Path, choice: Choice) -> list[str]:
    """Returns what the user must know about the result."""
    task = open_task(source, "cpu", settings.get("trust_remote_code", False))
    model, tokenizer, notes = task.model, task.tokenizer, []
    if isinstance(task, Regress) and choice.dtype:
        task.require_room_in(getattr(torch, choice.dtype))
    if choice.format == "transformers":
        write_transformers(model, tokenizer, folder, choice.dtype)
        task.save_extras(folder)
    elif choice.format == "adapter":
        notes = write_adapter(model, tokenizer, folder, choice.dtype)
    elif choice.format == "gguf":
        from nbtrain.models.exports.gguf_model import write_gguf

        write_source(model, tokenizer, folder)
        notes = write_gguf(model, tokenizer, folder, choice, is_chat=False, stop=None)
    else:
        _write_onnx(task, folder, int8=bool(choice.quantization))
    task.spec.save(folder)
    return notes


def _write_onnx(task: Task, folder: Path, *, int8: bool) -> None:
    from nbtrain.models.exports.onnx_model import write_onnx

    def outputs(output: Any, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        if task.spec.task == "embed":
            states = output.last_hidden_state
            return {"sentence_embedding": pooled(states, mask, task.spec.pooling), "last_hidden_state": states}
        return {name: output[name] for name in ("logits", "start_logits", "end_logits") if name in output}

    write_source(task.model, task.tokenizer, folder)
    write_onnx(merged_copy(task.model), task.tokenizer, folder, outputs, task.spec.max_length, int8)
