"""The output layers that read a text's vector together with its row's columns."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from nbtrain.engines.finetune.ridge import fit_ridge
from nbtrain.training.linear_head import Losses, fit_linear_head

FILE = "columns.safetensors"
_HIDDEN, _LENGTH = 64, 3.0
"""The hidden units, and the usual length of a text's vector as they get it."""
_SCALES, _WEIGHED_ROWS, _WEIGHED_WIDTH = (0.0, 0.1, 0.3, 1.0, 3.0), 2000, 128
_STEPS, _BATCH_ROWS, _LOOK_EVERY, _PATIENCE, _FEWEST_ROWS = 1000, 256, 10, 200, 50
_WORTH_IT = 0.95


class Fusion(nn.Module):
    """A linear layer, and beside it a hidden one for columns whose meaning depends on the text."""

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, width: int, columns: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.linear, self.hidden = nn.Linear(width + columns, outputs), nn.Linear(width + columns, _HIDDEN)
        self.output = nn.Linear(_HIDDEN, outputs, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, vectors: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        with torch.autocast(vectors.device.type, enabled=False):
            joined = self.joined(vectors, columns)
            return self.linear(joined) + self.output(self.hidden(joined).relu())

    def joined(self, vectors: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        return torch.cat([(vectors - self.centre) / self.scale, columns], dim=1)

    def save(self, folder: Path) -> None:
        save_file({name: weight.cpu() for name, weight in self.state_dict().items()}, folder / FILE)

    @classmethod
    def load(cls, folder: Path) -> "Fusion":
        weights = load_file(folder / FILE)
        (outputs, inputs), width = weights["linear.weight"].shape, len(weights["centre"])
        fusion = cls(width, inputs - width, outputs)
        fusion.load_state_dict(weights)
        return fusion


class Fused(nn.Module):
    """A classifier with its fusion. It is saved as the two, so the classifier stays an ordinary one."""

    def __init__(self, model: Any, fusion: Fusion) -> None:
        super().__init__()
        self.model, self.fusion, self.config = model, fusion, model.config

    def forward(self, columns: torch.Tensor, **inputs: Any) -> dict[str, torch.Tensor]:
        output, mask = self.model(**inputs, output_hidden_states=True), inputs["attention_mask"][..., None]
        vectors = (output.hidden_states[-1].float() * mask).sum(1) / mask.sum(1)
        return {"logits": self.fusion(vectors, columns), "of_text": output.logits, "vectors": vectors}

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()


def fitted_fusion(
    vectors: torch.Tensor, columns: torch.Tensor, owners: np.ndarray, targets: np.ndarray, losses: Losses
) -> Fusion:
    """Fit it to frozen vectors. `owners` name the column that each encoded number comes from."""
    fusion = Fusion(vectors.shape[1], columns.shape[1], targets.shape[1]).to(vectors.device)
    fusion.centre = vectors.mean(0)
    fusion.scale = (vectors - fusion.centre).norm(dim=1).square().mean().sqrt().clamp(min=1e-6) / _LENGTH
    joined = fusion.joined(vectors, columns)
    scales = torch.from_numpy(_scales(joined.cpu().numpy(), owners, targets)).to(joined)
    fit_linear_head(fusion.linear, joined * scales, losses, scale=1.0)
    fusion.linear.weight.data *= scales
    if len(joined) >= _FEWEST_ROWS:
        _fit_hidden_layer(fusion, vectors, columns, losses)
    return fusion


def _scales(joined: np.ndarray, owners: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Weigh each column against the text, by leave-one-out error. One that says nothing then costs nothing."""
    width, rows = joined.shape[1] - len(owners), np.random.default_rng(0).permutation(len(joined))[:_WEIGHED_ROWS]
    left, sizes, _ = np.linalg.svd(joined[rows, :width] / _LENGTH, full_matrices=False)
    text, scales = (left * sizes)[:, :_WEIGHED_WIDTH], np.zeros(len(owners))

    def error(name: str, scale: float) -> float:
        tried = np.where(owners == name, scale, scales)
        return fit_ridge(np.hstack([text, (joined[rows, width:] * tried)[:, tried > 0]]), targets[rows]).error

    for name in dict.fromkeys(owners.tolist()) if len(rows) > 1 else ():
        scales[owners == name] = _SCALES[np.argmin([error(name, scale) for scale in _SCALES])]
    return np.concatenate([np.full(width, 1 / _LENGTH), scales])


@torch.enable_grad()
def _fit_hidden_layer(fusion: Fusion, vectors: torch.Tensor, columns: torch.Tensor, losses: Losses) -> None:
    """Train for as many steps as help on a fifth of the rows, which may be none."""
    rows = torch.arange(len(vectors), device=vectors.device)

    def train(module: Fusion, learned: torch.Tensor, held: torch.Tensor, steps: int) -> list[float]:
        optimizer = torch.optim.AdamW([*module.hidden.parameters(), module.output.weight], 3e-3, weight_decay=0.1)
        random, path = np.random.default_rng(0), list[float]()
        for step in range(steps):
            if len(held) and step % _LOOK_EVERY == 0:
                path.append(float(losses(module(vectors[held], columns[held]).detach(), held).sum()))
                if step - _LOOK_EVERY * np.argmin(path) >= _PATIENCE:
                    break
            own = learned[random.permutation(len(learned))[:_BATCH_ROWS].tolist()]
            losses(module(vectors[own], columns[own]), own).mean().backward()
            optimizer.step()
            module.zero_grad()
        return path

    path = train(copy.deepcopy(fusion), rows[rows % 5 > 0], rows[rows % 5 == 0], _STEPS)
    if min(path) < _WORTH_IT * path[0]:
        train(fusion, rows, rows[:0], _LOOK_EVERY * int(np.argmin(path)))
