"""What an engine declares. A module that defines an Engine must be quick to import: the kernel imports it."""

import dataclasses
import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed, UnknownLayout, listing, require_package
from nbtrain.data import limits, snapshots
from nbtrain.data.findings import Example, Findings
from nbtrain.data.kinds import CATEGORY
from nbtrain.data.mapping import with_map
from nbtrain.data.sources import DATA_SUFFIXES, Source, suffix_of, to_source
from nbtrain.engines.layout_help import OTHERS, layout_help
from nbtrain.engines.marked_split import with_parts_found
from nbtrain.engines.predictor import Predictor
from nbtrain.export.exporter import Exporter
from nbtrain.models import revisions
from nbtrain.models.memory import Lengths, Workload
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics
from nbtrain.training.options import RUN_PREFIX
from nbtrain.training.results import EVAL_ROWS
from nbtrain.training.stage import Stage
from nbtrain.training.verdict import Headline, report_test

if TYPE_CHECKING:
    import pandas as pd

NO_FUNCTIONS: dict[str, Any] = {"metric": None, "lower_is_better": None, "map": None}
"""For the helper's options. It runs without torch, which the user's code may import."""
MAPPED = ("data", "eval", "test")
"""The options whose records go through --map."""


class Engine(ABC):
    name: str
    summary: str
    options: type
    exporter: type[Exporter]
    training: Stage
    """The stage that trains, in an engine that has only one."""
    extra: str
    requires: tuple[str, ...]
    """Modules that the extra installs."""
    makes_own_table = False
    """If so, its `check` obeys a marked split, since the data is no table until then."""
    scoring_variants: tuple[str, ...] = ()
    """Variants that only judge others, which a playground does not offer beside them."""
    members: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    """Extra methods of its runs. Each gets `call(method, *arguments, live=, variant=)`, which asks the predictor."""
    attributes: ClassVar[Mapping[str, Callable[[list[Path]], Any]]] = {}
    """Extra properties of its runs. Each reads the stages' folders once the run has ended."""

    @abstractmethod
    def check(self, options: Any, *, thorough: bool) -> tuple[Any, Findings]:
        """Fill in what was left to inference and look for mistakes, without importing a framework.

        Unless `thorough`, only the head of a large file is read.
        """

    def examine(self, options: Any, *, thorough: bool) -> tuple[Any, Findings]:
        """Do `check` on the records that --map makes, and on the parts that a column of them marks."""
        given, first = options, Findings()
        sources = {name: source for name in MAPPED if isinstance(source := getattr(options, name), Source)}
        if others := options.data.passed_over:
            first.notes.append(
                f"{options.data.name}: left out {listing(others)}, whose suffix names no format of data."
            )
        if options.map:
            made = {name: with_map(source, options.map, first.notes) for name, source in sources.items()}
            options = dataclasses.replace(options, **made)
        try:
            options = options if self.makes_own_table else with_parts_found(options, first)
            options, findings = self.check(options, thorough=thorough)
        except UnknownLayout as error:
            if given.map:
                raise InputError(f"{error} That is the data as --map returns it.") from None
            source = next((one for one in sources.values() if str(error).startswith(f"{one.name} ")), given.data)
            raise InputError(f"{error}{layout_help(source, given, self.name, self.wanted(given))}") from None
        findings.choices += first.choices
        findings.notes[:0] = first.notes
        return options, findings

    def wanted(self, options: Any) -> dict[str, str]:
        """Return the fields that it reads without being told, each with its kind."""
        return {"label": CATEGORY, OTHERS: ""}

    def stages(self, options: Any) -> list[Stage]:
        return [self.training, *self.test_stages(options)]

    def test_stages(self, options: Any) -> list[Stage]:
        return [Stage("test", self.test, parallel=False)] if options.test else []

    def test(self, options: Any, context: Context) -> Metrics:
        """Score the finished model on --test."""
        context.report.progress("Scoring the test data")
        model = context.stage_folder("train") / "models" / "model"
        predictor = self.predictor(str(model), context.device, vars(options))
        predictor.metric = options.metric
        metrics = predictor.evaluate(options.test)
        return report_test(context.report, metrics, [Headline(predictor.headlines[0], metrics["rows"], predictor.unit)])

    def run(self, stage: Stage, options: Any, context: Context) -> Metrics:
        """Do one stage's work in this process, and return its metrics."""
        revisions.request(options)
        return stage.run(options, context)

    @abstractmethod
    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        """Load a model folder that this engine wrote. `settings` are the run's options as JSON."""

    def exporter_of(self, model: str, settings: Mapping[str, Any]) -> Exporter:
        """Return what exports a model folder that this engine wrote."""
        return self.exporter(model, settings)

    def check_models(self, options: Any, given: Collection[str]) -> None:  # noqa: B027 - not every engine has any
        """Refuse, for --check, the models among the `given` options that a worker could not use."""

    def longest_allowed(self, options: Any) -> Lengths | None:
        """Return the longest sequence that the options allow, for the memory plan, before any text is tokenised.

        None in an engine that has no plan.
        """
        return None

    def workloads(self, options: Any, lengths: Lengths) -> list[Workload]:
        """Return what each stage holds in memory."""
        return []

    def linked_files(self, options: Any) -> dict[str, dict[str, int]]:
        """Return, for each option whose data names further files, their paths and the sizes that they had at launch."""
        return {}

    def inputs(self, value: Any) -> Any:
        """Return what was passed to `predict`, in a form that can travel to the model server."""
        is_one_text = isinstance(value, str) and not names_data(value)
        return to_source([value] if is_one_text else value, name="the input" if is_one_text else None)

    def labelled(self, value: Any) -> Any:
        """Return what was passed to `evaluate`, in a form that can travel to the model server."""
        return to_source(value, splits=("test", "validation"))

    def with_corpus(self, labelled: Any, corpus: Any) -> Any:
        """Return what `labelled` gave, with the passages that its queries are to search."""
        raise InputError(f"corpus is for a model that searches, and %{self.name} trains none. Leave it out.")

    def headline(self, options: Any) -> str | None:
        """Return the final metric by which runs are compared. None stands for the first."""
        name: str | None = options.best_by
        return name

    def settled_by_model(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the options that a line leaves out if it starts from the model of a run with these."""
        return ("from_scratch", "revision", "tokenizer")

    def has_base(self, options: Mapping[str, Any]) -> bool:
        """Say whether variant="base" stands for --model. Its predictor gets the trained folder as `prompted_as`."""
        return False

    def model_metrics(self, stage: Path, metrics: Metrics, run_metrics: Metrics) -> Metrics:
        """Return the metrics of a finished stage's model, where they are not simply the stage's `metrics`."""
        return metrics

    def completed(self, predictions: "pd.DataFrame", stage: Path, call: Callable[..., Any]) -> "pd.DataFrame":
        """Return a stage's saved predictions, or a new frame that adds what training skipped.

        `call` asks the predictor.
        """
        return predictions

    def held_data(self, stage: Path) -> Any:
        """Return a stage's evaluation rows as `evaluate` takes them."""
        return snapshots.load(stage / EVAL_ROWS)

    def exports(self, variants: list[str]) -> dict[str, str]:
        """Return the subfolders of an export and the variant in each. With none, it holds the main model alone."""
        return {}

    def packages(self, options: Any) -> dict[str, str]:
        """Return the modules that a run needs, and the extra that installs each."""
        trackers = set(getattr(options, "report_to", None) or ()) - {"none"}
        optional = {
            "deepspeed": getattr(options, "deepspeed", None) and "deepspeed",
            "bitsandbytes": getattr(options, "quantize", None) and "quantize",
            "submitit": getattr(options, "slurm", None) and "slurm",
            "tensorboard": "tensorboard" in trackers and "tensorboard",
            "accelerate": trackers and "accelerate" not in self.requires and "tensorboard",
        }
        return dict.fromkeys(self.requires, self.extra) | {module: extra for module, extra in optional.items() if extra}

    def require_packages(self, options: Any) -> None:
        for module, extra in self.packages(options).items():
            require_package(module, self.name, extra)


def training_stage(function: str | Callable[..., Metrics], **details: Any) -> Stage:
    """Return the usual stage: it is named train, and leaves one model."""
    return Stage("train", function, ignores=frozenset({"test"}), variants=("model",), **details)


def require_room(options: Any) -> None:
    """Refuse at launch what a worker on this machine could not hold."""
    if not options.is_elsewhere:
        limits.check_fits(options.data.name, options.data.size)


def names_data(text: str) -> bool:
    if text.startswith(("sample:", "hf://")) or os.path.isfile(text):  # noqa: PTH113
        return True
    if any(character.isspace() for character in text) or "://" in text:
        return False
    return suffix_of(Path(text)) in DATA_SUFFIXES or ("/" in text and bool(glob.glob(text)))  # noqa: PTH207


def as_rows(value: Any) -> Any:
    """Return a single row, given as a dict of its cells, as a list of rows. Anything else stays as it is."""
    is_one_row = isinstance(value, Mapping) and not all(isinstance(item, list) for item in value.values())
    return [value] if is_one_row else value


def with_tokenizer(function: str, model: str, arguments: tuple[Any, ...], plain: list[Example]) -> Findings:
    """Return the examples that `function` gives in a helper process, or the `plain` ones without a tokenizer."""
    try:
        if model.startswith(RUN_PREFIX):
            raise InputError(f"The tokenizer of {model} is loaded only when the run starts.")
        findings: Findings = helper_process.call(function, *arguments, without=("torch", "torchvision"))
    except (InputError, RunFailed) as error:
        reason = str(error).partition("\n")[0]
        return Findings(marked=plain, warnings=[f"The examples are shown without template or truncation. {reason}"])
    return findings


def decoded(tokenizer: Any, ids: Sequence[int], trained: Sequence[int]) -> Example:
    """Each piece is cut from the whole, since a tokenizer may drop the space before a piece that it decodes alone."""
    pieces, count, done = [], 0, 0
    for is_trained, run in groupby(trained):
        count += len(list(run))
        text = tokenizer.decode(list(ids[:count]), clean_up_tokenization_spaces=False)
        pieces.append((text[done:], bool(is_trained)))
        done = len(text)
    return pieces


def with_target(given: str, target: str) -> Example:
    return [(f"{given} → ", False), (target, True)]
