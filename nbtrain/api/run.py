"""The Run: a handle on a run's folder. It holds no state, so any number of them agree."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.api import notebook
from nbtrain.api.exports import destination_at, part_of_run
from nbtrain.api.model import TrainedModel
from nbtrain.api.notebook import wait_until_ended
from nbtrain.core.errors import InputError, RunFailed, members_checking_keywords
from nbtrain.core.events import EventKind
from nbtrain.core.files import read_json
from nbtrain.core.options import declared
from nbtrain.core.text import figure, say, without_escapes
from nbtrain.data import snapshots
from nbtrain.data.mapping import with_map
from nbtrain.data.sources import Source
from nbtrain.engines.base import Engine
from nbtrain.engines.registry import get_engine
from nbtrain.export.hub import push
from nbtrain.export.pipeline import Checking, Destination, export
from nbtrain.kernels_support.execution import launch
from nbtrain.kernels_support.execution.remote import copies
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.serving.run_models import answering_variants, check_variant, served_model
from nbtrain.kernels_support.store import signatures
from nbtrain.kernels_support.store.catalog import opening_code
from nbtrain.kernels_support.store.command_lines import line_of, save_config
from nbtrain.kernels_support.store.event_log import read_events
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder, resolved_options
from nbtrain.kernels_support.store.marks import marks_of
from nbtrain.kernels_support.store.models import find_model, stage_of
from nbtrain.kernels_support.store.stored_options import StoredMap
from nbtrain.training import evaluation
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.results import EVAL_ROWS, PREDICTIONS, SIZES
from nbtrain.widgets.selection import selected_rows


@dataclass(frozen=True)
class Verdict:
    text: str
    outcome: str | None
    """It is "better", "unclear" or "worse", or None where nothing was compared row by row."""


@members_checking_keywords
class Run(TrainedModel):
    """A training run in the background.

    Members that need the result wait for it. On a stopped run they use the best checkpoint. `live=True`
    uses the weights as they are now, and `variant=` picks among a run's models.
    """

    _called = "A run"

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    @property
    def name(self) -> str:
        return str(self._folder.record()["name"])

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def options(self) -> dict[str, Any]:
        """Return every option, with what was inferred or defaulted filled in."""
        return resolved_options(self._folder)

    @property
    def status(self) -> str:
        """Return "queued", "running", "done", "stopped", "failed" or "deleted"."""
        return str(self._folder.state()["status"]) if self._folder.exists() else "deleted"

    @property
    def machine(self) -> str | None:
        """Return how a run with --on stands with its machine."""
        state = self._folder.state()
        return (state.get("machine") or state.get("warning")) if self.options.get("on") else None

    def wait(self, timeout: float | None = None) -> "Run":
        """Return once the run is done or stopped. Interrupting the wait leaves the run going."""
        wait_until_ended(self._folder, timeout)
        if (state := self._folder.state())["status"] == "failed":
            raise RunFailed(f"{self.name} failed. {state['cause']}")
        return self

    def stop(self) -> "Run":
        """Save a checkpoint and end every process of the run."""
        if self.status in ACTIVE:
            self._folder.request_stop()
        wait_until_ended(self._folder, None)
        return self

    def resume(self, **changes: Any) -> "Run":
        """Go on from the last checkpoint, perhaps on another machine, with a smaller batch or for more epochs."""
        if self._folder.stop_requested() and not ("on" in changes and copies.is_out_of_reach(self._folder)):
            wait_until_ended(self._folder, None)
        notebook.share_token()
        for note in launch.resume(self._folder, changes):
            say(note)
        return self

    def trust(self) -> "Run":
        """Let nbtrain execute the code that is stored with this run. That is asked once, of runs from elsewhere."""
        signatures.trust_run(self._folder)
        return self

    @property
    def history(self) -> pd.DataFrame:
        """Return everything logged so far, a row for each stage and step."""
        rows: dict[tuple[str, int], dict[str, Any]] = {}
        for event in read_events(self._folder.events):
            if event["kind"] == EventKind.METRICS:
                row = rows.setdefault((event["stage"], event["step"]), {"stage": event["stage"], "step": event["step"]})
                row |= {"time": event["time"]} | {
                    name: np.nan if value is None else value for name, value in event["values"].items()
                }
        frame = pd.DataFrame(list(rows.values()) or {"stage": [], "step": [], "time": []})
        return frame.assign(time=pd.to_datetime(frame["time"], unit="s", utc=True))

    @property
    def metrics(self) -> dict[str, Any]:
        """Return the final figures. Those on the evaluation data have no prefix."""
        metrics = self.wait()._folder.metrics()
        stages = [stage["name"] for stage in self._folder.record()["stages"] if not stage.get("after")]
        stage = next((name for name in stages if not self._folder.result(name)), None)
        best = Checkpoints(self._folder.stage(stage) / "checkpoints").best() if stage else None
        if stage and best and (best.state["metrics"] or not metrics):
            say(f"{self.name} is stopped, so this uses its best checkpoint, from step {best.step:,}.")
            metrics |= best.state["metrics"] or self._evaluate_held_out(served_model(self._folder), stage).metrics
            metrics |= read_json(self._folder.stage(stage) / SIZES, {})
        return {name: np.nan if value is None else value for name, value in metrics.items()}

    @property
    def verdict(self) -> Verdict:
        """Return how the model stands against the strongest simple method, as the panel says it."""
        event = self._verdict_event()
        return Verdict(event["text"], event.get("outcome"))

    @property
    def baselines(self) -> pd.DataFrame:
        """Return each simple method's figure on the evaluation rows."""
        rows = self._verdict_event().get("baselines", [])
        return pd.DataFrame(rows, columns=["method", "metric", "value"]).set_index("method")

    def _verdict_event(self) -> dict[str, Any]:
        events = [event for event in read_events(self.wait()._folder.events) if event["kind"] == EventKind.VERDICT]
        events = [event for event in events if self._folder.result(event["stage"])]
        if not events:
            raise InputError(f"{self.name} has no verdict, which comes when a stage that evaluates has finished.")
        return next((event for event in reversed(events) if event.get("outcome")), events[0])

    @property
    def predictions(self) -> pd.DataFrame:
        """Return every evaluation row, under its own index, with the truth, the prediction and its score."""
        model = self._model(False, None)
        if (saved := Path(model.model).parent.parent / PREDICTIONS).exists():
            stage, stored = self._folder.stage(stage_of(self._folder, None)[0]), snapshots.load(saved)
            if (whole := self._engine.completed(stored, stage, model.call)) is not stored:
                with suppress(OSError):  # In a read-only folder, they are made anew each time.
                    snapshots.save(whole, saved)
            return whole
        predictions: pd.DataFrame = self._evaluate_held_out(model, stage_of(self._folder, None)[0]).predictions
        return predictions

    def panel(self) -> Any:
        """Return the live panel, with the run's whole history."""
        from nbtrain.widgets.panel import Panel

        def export_to(path: str, keywords: dict[str, Any], tell: Callable[[str], None]) -> None:
            self._export(destination_at(path, tell), Checking.of(True, None, None), **keywords)

        return Panel(self._folder, export_to)

    @property
    def selection(self) -> pd.DataFrame:
        """Return your own rows, with their index, for the points or the matrix cell last selected in a panel."""
        return selected_rows(self._folder)

    def playground(self, *, variant: str | None = None) -> Any:
        """Return a panel for trying the model. It works while the run is still training."""
        from nbtrain.widgets.playground import Playground

        check_variant(self._folder, variant)
        return Playground(
            self.name,
            lambda chosen, live, cancelled: served_model(self._folder, chosen, live=live, cancelled=cancelled),
            lambda: answering_variants(self._folder, also=variant),
            call=opening_code(self._folder),
            variant=variant,
            marks=marks_of(self._folder),
        )

    def logs(self) -> str:
        """Return the workers' output."""
        return _Output(without_escapes(self._folder.log_text()))

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        live: bool = False,
        variant: str | None = None,
        check: bool = True,
        check_data: Any = None,
        check_rows: int | None = None,
        **options: Any,
    ) -> Path:
        """Write the model to a folder with its card, and check it in its own runtime. An earlier export is replaced.

        `format`, `dtype` and `quantization` say how it is written. The check runs on some of the evaluation rows, or
        of `check_data`.
        """
        to = destination_at(path)
        self._export(to, Checking.of(check, check_data, check_rows), live=live, variant=variant, **options)
        return to.folder

    def push_to_hub(
        self,
        repo: str,
        *,
        private: bool = True,
        token: str | None = None,
        commit_message: str = "Upload a model trained with nbtrain",
        check: bool = True,
        **options: Any,
    ) -> str:
        """Upload one model's export with its card, and return its address. The other keywords are those of `export`."""
        checking = Checking.of(check, options.pop("check_data", None), options.pop("check_rows", None))
        variant, live = options.pop("variant", None), options.pop("live", False)
        part = part_of_run(self._folder, self._model(live, variant), variant)
        notebook.share_token()
        return push(part, repo, checking, options, private=private, token=token, message=commit_message)

    @property
    def line(self) -> str:
        """Return the magic line that repeats this run."""
        return _Output(line_of(self._folder))

    def save_config(self, path: str | os.PathLike[str]) -> Path:
        """Write the YAML file with which --config repeats this run."""
        return save_config(self._folder, path)

    def load(self, *, live: bool = False, variant: str | None = None) -> Any:
        """Return the native model, in this process and on the CPU. This imports the framework."""
        model = self._model(live, variant).here()
        return self._engine.predictor(model.model, "cpu", model.settings).native()

    def __getattr__(self, name: str) -> Any:
        """Return a member that only some engines' runs have."""
        if name.startswith("_") or name not in self._engine.attributes:
            return super().__getattr__(name)
        record = self.wait()._folder.record()
        value = self._engine.attributes[name]([self._folder.stage(stage["name"]) for stage in record["stages"]])
        categorical = record["inputs"].get("data", {}).get("categorical", ())
        if categorical and isinstance(value, pd.DataFrame):
            return value.astype({column: "category" for column in categorical if column in value})
        return value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._engine.members, *self._engine.attributes]

    def __repr__(self) -> str:
        if not self._folder.exists():
            return f"<Run in {self.path}, which is gone>"
        result, metrics = self._folder.headline(), self._folder.metrics()
        if result and f"{result[0]}_low" in metrics:
            return f"<Run {self.name}: {self.status}, {evaluation.stated(metrics, result[0], metrics['eval_rows'])}>"
        return f"<Run {self.name}: {self.status}{f', {result[0]} {figure(result[1])}' if result else ''}>"

    @property
    def _engine(self) -> Engine:
        return get_engine(self._folder.record()["engine"])

    def _saved_variants(self) -> list[str]:
        """Return the saved variants, the last stage's first."""
        names = [name for stage in reversed(self._folder.record()["stages"]) for name in stage["variants"]]
        return [name for name in names if find_model(self._folder, name)]

    def _labelled(self, data: Any) -> Any:
        if "map" in self._folder.record()["inputs"]:
            notes: list[str] = []
            data = with_map(declared(self._engine.options)["test"].convert(data), StoredMap(self._folder.path), notes)
            for note in notes:
                say(note)
        return super()._labelled(data)

    def _model(self, live: bool, variant: str | None) -> ServedModel:
        check_variant(self._folder, variant)  # A misspelt variant should not cost a wait of hours.
        if not live:
            self.wait()
        notebook.share_token()  # An adapter's base may be private.
        model = served_model(self._folder, variant, live=live)
        if model.step is not None:
            which = "the weights" if live else "its best checkpoint,"
            say(f"{self.name} is {self.status}, so this uses {which} from step {model.step:,}.")
        return model

    def _export(
        self, to: Destination, checking: Checking, *, live: bool = False, variant: str | None = None, **options: Any
    ) -> None:
        """Only the default format holds several models, since any other is read from the top of its folder."""
        parts = {"": part_of_run(self._folder, self._model(live, variant), variant)}
        if not variant and options.get("format") in (None, "transformers"):
            parts = {
                name: part_of_run(self._folder, served_model(self._folder, its_variant, live=live), its_variant)
                for name, its_variant in self._engine.exports(self._saved_variants()).items()
            } or parts
        export(parts, to, checking, options)

    def _evaluate_held_out(self, model: ServedModel, stage: str) -> Any:
        """Evaluate the held-out rows for a run that was stopped before its first evaluation."""
        return model.call(
            "evaluation", Source("the evaluation rows", frame=snapshots.load(self._folder.stage(stage) / EVAL_ROWS))
        )


class _Output(str):
    """Text that a notebook shows as it is, without quotes and escapes."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
