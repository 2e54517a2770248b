"""Run model.onnx where a task expects the torch model, so that an export is read and scored as its run is."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from nbtrain.core.errors import InputError, require_package
from nbtrain.models.folders import ONNX_FILE


class OnnxModel(torch.nn.Module):
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__()
        require_package("onnxruntime", "An ONNX model", "onnx")
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        self.config = config
        self.session = onnxruntime.InferenceSession(folder / ONNX_FILE, settings, ["CPUExecutionProvider"])

    def forward(self, **inputs: Any) -> Any:
        wanted = [one.name for one in self.session.get_inputs()]
        arrays = {name: inputs.get(name, torch.zeros_like(inputs["input_ids"])).long().numpy() for name in wanted}
        names = [one.name for one in self.session.get_outputs()]
        outputs = dict(zip(names, map(torch.from_numpy, self.session.run(None, arrays)), strict=True))
        # Tasks average these for their map of the rows, which an export does not draw.
        return SimpleNamespace(**outputs, hidden_states=[torch.zeros(*inputs["input_ids"].shape, 1)])

    def can_generate(self) -> bool:
        return False

    @property
    def base_model(self) -> Any:
        raise InputError(
            'An ONNX export gives its head\'s outputs and no more. For vectors, use format="transformers".'
        )
