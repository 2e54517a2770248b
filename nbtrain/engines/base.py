"""What an engine declares. A module that defines an Engine must be quick to import: the kernel imports it."""

import glob
import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from nbtrain.core.errors import InputError
from nbtrain.data import limits
from nbtrain.data.findings import Findings
from nbtrain.data.sources import DATA_SUFFIXES, Source, suffix_of, to_source
from nbtrain.models import revisions
from nbtrain.models.memory import Lengths, Workload
from nbtrain.training.context import Context
from nbtrain.training.own_metrics import own_metrics
from nbtrain.training.progress import Evaluation

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

Metrics = dict[str, Any]
UNSEEN_LABEL_ROWS = "unseen_label_rows"
"""In what `evaluate` returns, if there are any."""


@dataclass(frozen=True)
class Stage:
    name: str
    function: str
    """"module:name" of `train(options, context)`, which returns the stage's final metrics."""
    ignores: frozenset[str] = frozenset()
    """Options that cannot change this stage's result."""
    variants: tuple[str, ...] = ()
    """The models that it leaves in models/. The first is its main one."""
    parallel: bool = True
    """False if one process does the work, whatever --procs says."""
    launcher: Literal["plain", "mpi"] = "plain"
    """How several ranks start: as plain processes with torch.distributed's variables, or through mpiexec."""
    answers: bool = True
    """False if its models serve later stages, and are used only when asked for by name."""
    after: tuple[str, ...] | None = None
    """The stages that it builds on, if not simply the one before it."""

    def train(self, options: Any, context: Context) -> Metrics:
        module, name = self.function.split(":")
        revisions.request(options)
        metrics: Metrics = getattr(import_module(module), name)(options, context)
        return metrics


class OwnRun(Protocol):
    """What a predictor may ask of the run that trained its model."""

    @property
    def cache(self) -> Path:
        """The folder of what its workers computed for later runs."""

    def option(self, name: str) -> Any:
        """As a worker has it. For a function, this runs code from the run's folder, so only `evaluate` asks."""

    def model(self, variant: str) -> str | None:
        """Its folder, once it has been saved."""


class Predictor(ABC):
    """A trained model, as the model server calls it. A generator method streams.

    An engine's `members` may call further methods, which only its own predictors have.
    """

    def __init__(self) -> None:
        self.check_cancelled: Callable[[], None] = lambda: None
        """Long methods call this between batches. It raises once nobody is waiting for the answer."""
        self.run: OwnRun | None = None
        """Set by the model server. An export has none."""
        self.metric: Callable[..., Any] | None = None
        """A test stage sets its --metric here."""

    @property
    def metric_function(self) -> Callable[..., Any] | None:
        """The run's --metric."""
        return self.metric or (self.run.option("metric") if self.run else None)

    def own_metrics(self, evaluation: Evaluation) -> Metrics:
        return own_metrics(self.metric_function, evaluation)

    @abstractmethod
    def native(self) -> Any:
        """The framework's own model."""

    @abstractmethod
    def predict(self, source: Source, /, *arguments: Any, **options: Any) -> "pd.DataFrame":
        """A row for each input, under the input's index."""

    @abstractmethod
    def embed(self, source: Source) -> "np.ndarray":
        """A vector for each input."""

    def evaluate(self, data: Any, /) -> Metrics:
        """`data` comes from `Engine.labelled`."""
        raise InputError("This kind of model has no evaluate.")

    def generate(self, prompts: list[Any], **decoding: Any) -> list[list[str]]:
        """The texts for each prompt, which is a text or a list of messages."""
        raise InputError("This kind of model has no generate. Use predict.")

    def export(self, folder: Path, /, *arguments: Any, **options: Any) -> None:
        """Write what `open_model` and the framework's own loaders read, unless the engine's `Exporter` does."""
        raise InputError("This export cannot be converted. Export its run instead.")

    @abstractmethod
    def playground(self) -> dict[str, Any]:
        """The kind of playground and its controls, as JSON."""

    @abstractmethod
    def play(self, texts: list[Any], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The playground's answer, in parts."""


class Engine(ABC):
    name: str
    summary: str
    options: type
    extra: str
    requires: tuple[str, ...]
    """Modules that the extra installs."""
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

    @abstractmethod
    def stages(self, options: Any) -> list[Stage]: ...

    @abstractmethod
    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        """Load a model folder that this engine wrote. `settings` are the run's options as JSON."""

    def check_models(self, options: Any, given: Collection[str]) -> None:  # noqa: B027 - not every engine has any
        """For --check: refuse the models among the `given` options that a worker could not use."""

    def longest_allowed(self, options: Any) -> Lengths | None:
        """For the memory plan, before any text is tokenised. None in an engine that has no plan."""
        return None

    def workloads(self, options: Any, lengths: Lengths) -> list[Workload]:
        """What each stage holds in memory."""
        return []

    def linked_files(self, options: Any) -> dict[str, dict[str, int]]:
        """For each option whose data names further files: their paths, with the sizes that they had at launch."""
        return {}

    def inputs(self, value: Any) -> Any:
        """What was passed to `predict`, in a form that can travel to the model server."""
        is_one_text = isinstance(value, str) and not _names_data(value)
        return to_source([value] if is_one_text else value, name="the input" if is_one_text else None)

    def labelled(self, value: Any) -> Any:
        """What was passed to `evaluate`, likewise."""
        return to_source(value, splits=("test", "validation"))

    def headline(self, options: Any) -> str | None:
        """The final metric by which runs are compared. None stands for the first."""
        name: str | None = options.best_by
        return name

    def settled_by_model(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the options that a line leaves out if it starts from the model of a run with these."""
        return ("from_scratch", "revision", "tokenizer")

    def has_base(self, options: Mapping[str, Any]) -> bool:
        """Whether variant="base" stands for --model. Its predictor gets the trained folder as `prompted_as`."""
        return False

    def model_metrics(self, stage: Path, metrics: Metrics, run_metrics: Metrics) -> Metrics:
        """Those of a finished stage's model, where they are not simply the stage's `metrics`."""
        return metrics

    def completed(self, predictions: "pd.DataFrame", stage: Path, call: Callable[..., Any]) -> "pd.DataFrame":
        """A stage's saved predictions, or a new frame that adds what training skipped. `call` asks the predictor."""
        return predictions

    def exports(self, variants: list[str]) -> dict[str, str]:
        """The subfolders of an export and the variant in each. With none, it holds the main model alone."""
        return {}

    def packages(self, options: Any) -> dict[str, str]:
        """The modules that a run needs, and the extra that installs each."""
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
            if importlib.util.find_spec(module) is None:
                raise InputError(
                    f"{self.name} needs {module}, which is not installed. "
                    f'In nbtrain\'s source folder, run: pip install ".[{extra}]"'
                )


def require_room(options: Any) -> None:
    """Refuse at launch what a worker on this machine could not hold."""
    if not options.hosts and not options.slurm:
        limits.check_fits(options.data.name, options.data.size)


def _names_data(text: str) -> bool:
    if text.startswith(("sample:", "hf://")) or os.path.isfile(text):  # noqa: PTH113
        return True
    if any(character.isspace() for character in text) or "://" in text:
        return False
    return suffix_of(Path(text)) in DATA_SUFFIXES or ("/" in text and bool(glob.glob(text)))  # noqa: PTH207
