"""What a saved model needs besides its weights in order to read inputs and name its outputs."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from nbtrain.data.labels import Labels
from nbtrain.data.snapshots import from_json, to_json
from nbtrain.models.notes import read_notes, write_notes


@dataclass(frozen=True)
class Spec:
    task: str
    text: list[str]
    label: str | None = None
    columns: list[str] = field(default_factory=list)
    """Of the training table, in order, for reading files that have no header."""
    classes: list[Any] = field(default_factory=list)
    positive: int | None = None
    max_length: int = 512
    line_by_line: bool = False
    mlm_probability: float = 0.15
    target_mean: float = 0.0
    target_spread: float = 1.0
    """A regressor trains on (target - mean) / spread. A finished model has these folded into its last layer."""
    loss_scale: float | None = None
    """The spread that was folded in, so that `loss` means the same afterwards."""

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.classes)

    def save(self, folder: Path) -> None:
        fields = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        write_notes(folder, "finetune", fields | {"classes": to_json(self.classes)})

    @classmethod
    def load(cls, folder: Path) -> "Spec | None":
        saved = read_notes(folder, "finetune")
        return cls(**saved | {"classes": from_json(saved["classes"])}) if saved else None
