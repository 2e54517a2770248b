"""The slots of a model and how values become their signs. It is saved with the model."""

import dataclasses
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from nbtrain.core.errors import InputError
from nbtrain.data.labels import Labels
from nbtrain.data.snapshots import from_json, to_json
from nbtrain.models.folders import read_notes, write_notes

MADE_UP_TIME = "2001-02-13 04:05:06"


@dataclass(frozen=True)
class Slot:
    name: str
    kind: str
    """"category", "number" or "cross"."""
    wide: bool
    deep: bool
    edges: list[float] = field(default_factory=list)
    """A number's bucket is the count of edges that are not above it."""
    ranks: list[float] = field(default_factory=list)
    """At each edge, the number's normalised value: its quantile, scaled to mean 0 and variance 1."""
    parts: list[str] = field(default_factory=list)
    """The slots that a cross combines."""
    usual: str = ""
    """A value in the form of the column's own. It is made up, since a model's folder may be published."""
    form: str = ""
    """How its values are taken from a column's cells, if not as they are. `cells.py` has the forms."""
    key: str = ""
    """What the form needs: a separator, a position, a feature's index, a field's path or a time zone."""
    column: str = ""
    """The column that it reads, if that has another name."""
    variances: list[float] = field(default_factory=list)
    """For each label: how far its rare values' effects differ, which sets their first steps. `priors.py` finds it."""
    spelling: str = ""
    """The format of the column's times, or the decimal mark of its numbers."""
    folds_case: bool = False

    @property
    def source(self) -> str:
        return self.column or self.name

    def with_made_up_value(self) -> "Slot":
        """Keep what prediction takes from `usual`: that cells are lists, or how their dates are spelt."""
        if self.form == "date":
            return dataclasses.replace(self, usual=MADE_UP_TIME)
        if self.kind == "number":
            _, middle = min(zip(map(abs, self.ranks), self.edges, strict=True), default=(0, 0))
            return dataclasses.replace(self, usual=f"{middle:.15g}")
        with warnings.catch_warnings(action="ignore"):
            month_first, day_first = (guess_datetime_format(self.usual, dayfirst=first) for first in (False, True))
        form = month_first or day_first
        # A day above 12 shows which comes first, so it is used only where the real date did.
        day = 3 if month_first != day_first else 13
        date = pd.Timestamp(2001, 2, day, 4, 5, 6, tz="UTC").strftime(form) if form else ""
        return dataclasses.replace(self, usual="[]" if self.usual.startswith("[") else date)


@dataclass(frozen=True)
class Target:
    label: str
    classes: list[Any]
    """The negative value, then the positive one. A number has none."""
    mean: float = 0.0
    scale: float = 1.0
    """A number is learned as its distance from the mean, in these units."""
    against_rest: bool = False
    """Whether every value but the positive one is negative."""

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.classes)


@dataclass(frozen=True)
class Schema:
    slots: list[Slot]
    label: str
    classes: list[Any]
    """The first target's."""
    columns: list[str]
    """Of the training table, in order, for reading files that have no header."""
    embed_size: int
    optimizer: str
    arch: str = "widedeep"
    hidden_size: list[int] = field(default_factory=lambda: [512, 256, 256])
    split: dict[str, str] = field(default_factory=dict)
    """The option that shaped its split, with the column, for a run that goes on from it."""

    targets: list[Target] = field(default_factory=list)
    weight: str | None = None
    rank_by: str | None = None

    def __post_init__(self) -> None:
        if not self.targets:
            object.__setattr__(self, "targets", [Target(self.label, self.classes)])

    @cached_property
    def label_columns(self) -> list[str]:
        return [target.label for target in self.targets]

    @property
    def is_one_click(self) -> bool:
        return len(self.targets) == 1 and bool(self.classes)

    def named(self, name: str, target: Target) -> str:
        """Name a metric or a column for one label. With several labels, it ends in its own."""
        return f"{name}_{target.label}" if self.targets[1:] else name

    @cached_property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(slot.source for slot in self.slots if slot.kind != "cross"))

    @cached_property
    def used(self) -> list[Slot]:
        """Return the slots without those that serve only in a cross."""
        return [slot for slot in self.slots if slot.wide or slot.deep]

    @cached_property
    def deep(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.deep]

    @cached_property
    def numbers(self) -> list[Slot]:
        return [slot for slot in self.deep if slot.kind == "number"]

    def as_json(self) -> dict[str, Any]:
        targets = [dataclasses.asdict(one) | {"classes": to_json(one.classes)} for one in self.targets]
        return dataclasses.asdict(self) | {"classes": to_json(self.classes), "targets": targets}

    def save(self, folder: Path) -> None:
        slots = [slot.with_made_up_value() for slot in self.slots]
        write_notes(folder, "widedeep", dataclasses.replace(self, slots=slots).as_json())

    @classmethod
    def load(cls, folder: Path) -> "Schema":
        if (notes := read_notes(folder, "widedeep")) is None:
            raise InputError(f"{folder} is not a %widedeep model. Give run:NAME, or a folder from run.export.")
        if "recommender" in notes:
            raise InputError(f"{folder} is a recommender, which no other model can go on from. Leave --model out.")
        notes["slots"], notes["classes"] = [Slot(**slot) for slot in notes["slots"]], from_json(notes["classes"])
        targets = [Target(**one | {"classes": from_json(one["classes"])}) for one in notes.pop("targets")]
        return cls(**notes, targets=targets)
