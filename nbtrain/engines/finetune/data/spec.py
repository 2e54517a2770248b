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
    calibration: list[float] | None = None
    """A temperature and, for answers, a shift, that turn `score` into `confidence`. None if no rows were held out."""

    label_columns: list[str] = field(default_factory=list)
    """Where each of several labels has a column of its own."""
    separator: str | None = None
    """What joins several labels in a cell."""
    multi_hot: int | None = None
    """The number of labels, where a cell lists a 0 or a 1 for each."""
    thresholds: list[float] = field(default_factory=list)

    prefix: str = ""
    target_length: int = 128
    num_beams: int | None = None
    """None leaves a model from elsewhere its own way of decoding."""

    stride: int = 128
    longest_answer: int = 30
    may_abstain: bool = False

    pairing: str | None = None
    """What an embedding model learned from: pairs, triplets, scored or labels."""
    pooling: str | None = None
    passage_prefix: str | None = None
    """What goes before a passage, where `prefix` is for queries alone."""
    prompts: dict[str, str] = field(default_factory=dict)
    """All that the starting model declares, by name, for its export to declare too."""
    normalises: bool = True

    def prefix_of(self, column: int) -> str:
        """Texts that are compared as equals, as scored pairs are, all count as queries."""
        is_passage = column > 0 and self.pairing not in ("scored", "labels")
        return self.passage_prefix if is_passage and self.passage_prefix is not None else self.prefix

    @property
    def targets(self) -> list[str]:
        """The columns that hold what is learned."""
        return self.label_columns or ([self.label] if self.label else [])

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
