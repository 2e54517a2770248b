"""The options that mean the same in every engine."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from nbtrain.core.errors import InputError
from nbtrain.core.options import Columns, Duration, Function, Integer, Names, Number, OptionType, Switch, Text, option
from nbtrain.data.kinds import Types
from nbtrain.data.sources import Data, DataOrFraction, ReadHints, Source
from nbtrain.data.split import DEFAULT_MOST_ROWS, Begun, SplitSettings
from nbtrain.training.placement import Host, Hosts, SlurmSettings, gpu_count
from nbtrain.training.trainer_args import Tuning

RUN_PREFIX = "run:"


class RunReference(str):
    """The text run:NAME[/variant], with what is known of the run that it names."""

    path: Path
    options: Mapping[str, Any]
    model: Path | None = None
    """The folder of its model, if it has saved one."""


class Borrowed(str):
    """The folder of an earlier run's model, as a worker gets it."""

    run: Path
    """That run's own folder, which may be gone."""


class Model(OptionType):
    """A hub id, a folder (made absolute) or run:NAME[/variant]."""

    metavar = "MODEL"

    def __init__(self, parts: tuple[str, ...] = ()) -> None:
        """An export of several models stands for the first of these `parts` that it has, or else for its first."""
        self.parts = parts

    def convert(self, value: Any) -> str:
        if isinstance(value, RunReference):
            return value
        if type(value).__name__ == "Run":  # Its name may be another run's here.
            reference = RunReference(RUN_PREFIX + value.name)
            reference.path = value.path
            return reference
        if not isinstance(value, str | os.PathLike):
            raise ValueError(
                f"takes a hub id, a folder or run:NAME. Save this {type(value).__name__} to a folder first."
            )
        text = str(value)
        if text.startswith(RUN_PREFIX):
            return text
        if text and (folder := Path(text).expanduser()).is_dir():
            models = [folder / part for part in ("", *self.parts)] + sorted(
                path.parent for path in folder.glob("*/nbtrain.json")
            )
            return str(next((model for model in models if any(model.glob("*config.json"))), folder).resolve())
        if isinstance(value, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text):
            return text
        raise ValueError(f"{text} is neither a folder (looked from {Path.cwd()}) nor a hub id such as owner/name.")


class Device(OptionType):
    metavar = "DEVICE"

    def convert(self, value: Any) -> str:
        text = str(value).lower().replace("gpu", "cuda")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+(,\d+)*)?", text):
            raise ValueError(f"is auto, cpu, mps, cuda, or numbered GPUs as in cuda:0,1, not {value!r}.")
        return text

    def suggestions(self) -> tuple[str, ...]:
        return ("auto", "cpu", "cuda", "mps")


def eval_help(most: int, unit: str = "rows") -> str:
    what = "Data that chooses the best checkpoint, or the share of DATA to hold out."
    return f"{what} Default: a tenth, up to {most:,} {unit}."


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Source = option(
        None,
        Data(),
        "A notebook variable, a file, folder or glob, hf://owner/dataset[/config][:split], or sample:NAME.",
        group="Data",
    )
    eval: Source | float | None = option(
        None,
        DataOrFraction(),
        eval_help(DEFAULT_MOST_ROWS),
        group="Data",
    )
    test: Source | None = option(
        None, Data(splits=("test",)), "Data scored once at the end, as test_* metrics.", group="Data"
    )
    group: str | None = option(
        None,
        Columns("COLUMN[,COLUMN]"),
        "Keep rows that share a value in any of these columns on one side of the split.",
        group="Data",
    )
    split_by: str | None = option(None, Text("COLUMN"), "Hold out the latest rows by this time column.", group="Data")
    split_column: str | None = option(
        None,
        Text("COLUMN"),
        'The column that says train, validation or test; "" for none. Default: inferred.',
        group="Data",
    )
    keep_overlap: bool | None = option(
        None, Switch(), "Train on rows that --eval or --test has too, as some official splits require.", group="Data"
    )
    types: dict[str, str] | None = option(
        None,
        Types("COLUMN=KIND,..."),
        "What columns hold: category, number, time, list, text or image. Default: inferred.",
        group="Data",
    )
    map: Any = option(
        None,
        Function("record"),
        "f(record) turns each raw record, a dict, into a dict, a list of them, or None to leave it out.",
        group="Data",
    )
    limit: int | None = option(
        None, Integer(min=2), "Use a random sample of this many rows, for a quick trial.", group="Data"
    )

    epochs: float | None = option(
        None, Number(above=0), "Passes over the data.", group="Training", aliases=("num_train_epochs",), changeable=True
    )
    max_steps: int | None = option(
        None, Integer(), "End after this many optimiser steps.", group="Training", changeable=True
    )
    max_time: float | None = option(
        None,
        Duration(),
        "Fit the training into this much time, with fewer steps and by default a smaller model.",
        group="Training",
        changeable=True,
    )
    lr: float | None = option(
        None,
        Number(above=0),
        "Peak learning rate. Default: chosen for the model.",
        group="Training",
        aliases=("learning_rate",),
        changeable=True,
    )
    batch_size: int | None = option(
        None,
        Integer(),
        "Rows per process in each forward pass.",
        group="Training",
        aliases=("per_device_train_batch_size",),
        changeable=True,
    )
    seed: int = option(
        0, Integer(min=0, max=2**32 - 1), "Seeds the split, the order of rows and the model.", group="Training"
    )

    best_by: str | None = option(
        None, Text("METRIC"), "The metric that chooses the best checkpoint.", group="Evaluation"
    )
    metric: Any = option(
        None,
        Function("truth", "prediction"),
        "Also score each evaluation by f(truth, prediction), which gives a number or a dict of numbers.",
        group="Evaluation",
    )
    lower_is_better: bool | None = option(
        None,
        Switch(),
        "The figure of your --metric that --best-by names should be low. Default: if its name says so.",
        group="Evaluation",
    )
    eval_every: int | None = option(
        None,
        Integer(),
        "Steps between evaluations. Default: about ten a run.",
        group="Evaluation",
        aliases=("eval_steps",),
        changeable=True,
    )
    patience: int = option(
        5,
        Integer(min=0),
        "End early after this many evaluations with no new best; 0 never does.",
        group="Evaluation",
        changeable=True,
    )

    encoding: str | None = option(None, Text("NAME"), "The files' encoding. Default: detected.", group="Reading files")
    sep: str | None = option(
        None,
        Text("CHARACTER"),
        "The files' separator, or none for whole lines. Default: detected.",
        group="Reading files",
    )
    header: bool | None = option(
        None, Switch(), "Whether the first row holds column names. Default: detected.", group="Reading files"
    )

    device: str = option(
        "auto",
        Device(),
        "auto, cpu, mps, cuda or cuda:0,1. auto waits for a free GPU if there are any.",
        group="Placement",
        identifies=False,
    )
    procs: int = option(
        1, Integer(max=1024), "Processes that train together, one per GPU.", group="Placement", identifies=False
    )
    on: str | None = option(
        None, Host(), "Train on the machine that `ssh HOST` reaches.", group="Placement", identifies=False
    )
    hosts: list[str] | None = option(
        None, Hosts("A,B|FILE"), "Train on these machines, with --procs on each.", group="Placement", identifies=False
    )
    slurm: dict[str, Any] | None = option(
        None, SlurmSettings(), 'Submit as a job, as in "partition=gpu gpus=4".', group="Placement", identifies=False
    )
    checkpoint_every: float = option(
        300.0, Duration(), "Seconds, or a time, between checkpoints.", group="Placement", identifies=False
    )

    report_to: list[str] | None = option(
        None,
        Names("TRACKER"),
        "Also log the curves to tensorboard, wandb, mlflow or another tracker.",
        group="Run",
        identifies=False,
    )

    has_gpu: bool = False
    """This is no option. A launch sets it, for the defaults that depend on it."""
    begun: Begun = field(default_factory=Begun)
    """This is no option. A worker sets it from the stage's folder."""

    naming_options: ClassVar[tuple[str, ...]] = ("text", "label")

    @property
    def read_hints(self) -> ReadHints:
        return replace(ReadHints.of(vars(self)), described=self.named_columns)

    @property
    def named_columns(self) -> tuple[str, ...]:
        """Return the columns that flags name as the inputs and the targets."""
        given = filter(None, (getattr(self, name, None) for name in self.naming_options))
        return tuple(name for names in given for name in (names.split(",") if isinstance(names, str) else names))

    @property
    def is_elsewhere(self) -> bool:
        """Say whether the workers run on another machine than this."""
        return bool(self.on or self.hosts or self.slurm)

    @property
    def tuning(self) -> Tuning:
        return Tuning()

    def ignored_settings(self) -> list[str]:
        """Return a warning for each thing that was asked for and has no effect."""
        return []

    @property
    def holds_out(self) -> bool:
        """Say whether the final model has evaluation rows."""
        return self.eval != 0

    @property
    def shaping_columns(self) -> list[str]:
        """Return the names in --group or --split-by, as far as they can be told without the data."""
        return (
            list(dict.fromkeys([self.group, *self.group.split(",")]))
            if self.group
            else [*filter(None, [self.split_by])]
        )

    @property
    def split_settings(self) -> SplitSettings:
        return SplitSettings(
            self.seed,
            share=None if self.eval is None or isinstance(self.eval, Source) else self.eval,
            group=self.group,
            split_by=self.split_by,
            limit=self.limit,
            keep_overlap=bool(self.keep_overlap),
            begun=self.begun,
            is_mapped=bool(self.map),
        )

    def __post_init__(self) -> None:
        if self.data is None:
            raise InputError("Say what to train on: a variable, a file, or a built-in sample such as sample:reviews.")
        if self.hosts and self.slurm:
            raise InputError("--hosts and --slurm are two ways to choose machines. Keep one.")
        if self.slurm and self.procs == 1:
            object.__setattr__(self, "procs", max(gpu_count(self.slurm), 1))
        if self.lower_is_better and not (self.metric and self.best_by):
            raise InputError("--lower-is-better is for a --best-by that names a figure of your own --metric.")
        if self.eval == 0 and self.shaping_columns and not getattr(self, "folds", None):
            raise InputError("--group and --split-by shape a split, and --eval 0 makes none. Keep one.")
        if self.group and self.split_by:
            raise InputError("--group and --split-by are two different ways to split. Keep one.")
        if self.shaping_columns and isinstance(self.eval, Source) and not self.eval.part:
            raise InputError("--group and --split-by shape a split of DATA, but --eval names separate data. Keep one.")
