"""--report-to: the curves also go to experiment trackers, through Accelerate."""

import logging
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.options import declared
from nbtrain.training.context import Context
from nbtrain.training.options import Options

_DEFAULT_PROJECT = "nbtrain"
# Each tracker's word for a run's name.
_RUN_NAME = {
    "wandb": "name",
    "trackio": "name",
    "comet_ml": "name",
    "mlflow": "run_name",
    "swanlab": "experiment_name",
    "clearml": "task_name",
}


class Trackers:
    def __init__(self, options: Options, context: Context) -> None:
        self._options, self._context = options, context
        self._open: list[Any] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        """They are finished on the way out, however training ends: a worker exits without running exit handlers."""
        names = [name for name in self._options.report_to or () if name != "none"] if self._context.is_main else []
        with ExitStack() as finishing:
            finishing.callback(self._open.clear)
            for name in _all_installed() if names == ["all"] else dict.fromkeys(names):
                try:
                    self._open.append(self._start(name))
                except InputError:
                    raise
                except Exception as error:  # Each has its own types for a missing package, login or server.
                    raise InputError(f"--report-to {name} does not work here: {error}") from error
                finishing.callback(self._open[-1].finish)
            yield

    def log(self, step: int, split: str, metrics: Mapping[str, Any], epoch: float = 0.0) -> None:
        if self._open:
            values = {
                f"{split}/{name.removeprefix(f'{split}_')}": float(value)
                for name, value in metrics.items()
                if value is not None
            }
            for tracker in self._open:
                own = {"train/global_step": step} if tracker.name == "wandb" else {}
                tracker.log(values | {"train/epoch": epoch} | own, step=step)

    def _start(self, name: str) -> Any:
        from accelerate import tracking
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        # Its own logger raises where Accelerate has set up no devices, as under TensorFlow.
        tracking.logger = logging.getLogger(tracking.__name__)
        folder, tuning = self._context.folder, self._options.tuning
        run_name = tuning.run_name or f"{folder.parent.parent.name}-{folder.name}"
        if name not in LOGGER_TYPE_TO_CLASS:
            return _Callback(name, run_name, self._context)
        project = os.environ.get(_project_variable(name)) or tuning.project or _DEFAULT_PROJECT
        if name == "tensorboard":
            parent = os.environ.get("TENSORBOARD_LOGGING_DIR")
            own = "" if parent else f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}"
            tracker = LOGGER_TYPE_TO_CLASS[name](own, os.path.expanduser(parent or folder / "runs"))  # noqa: PTH111
        elif name == "mlflow":
            tracker = LOGGER_TYPE_TO_CLASS[name](tuning.project or "Default", run_name=run_name)
        else:
            extra = {_RUN_NAME[name]: run_name} if name in _RUN_NAME else {}
            if name == "trackio":
                places = {"space_id": tuning.trackio_space_id, "bucket_id": tuning.trackio_bucket_id}
                extra |= {key: value for key, value in places.items() if value}
            tracker = LOGGER_TYPE_TO_CLASS[name](project, **extra)
        tracker.main_process_only = False  # Only the first rank gets here, and Accelerate cannot tell that under MPI.
        tracker.start()
        if name != "tensorboard":  # Its table of settings would show up as a second run.
            tracker.store_init_configuration(self._settings())
        return tracker

    def _settings(self) -> dict[str, Any]:
        kind: type = type(self._options)
        values = {name: getattr(self._options, name) for name in declared(kind)}
        return {name: value for name, value in values.items() if isinstance(value, str | int | float)}


class _Callback:
    """A tracker that Accelerate lacks and transformers has as a callback, such as Neptune or CodeCarbon."""

    def __init__(self, name: str, run_name: str, context: Context) -> None:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS
        from transformers import TrainerControl, TrainerState, TrainingArguments
        from transformers.integrations import INTEGRATION_TO_CALLBACK

        if name not in INTEGRATION_TO_CALLBACK:
            known = sorted({*LOGGER_TYPE_TO_CLASS, *INTEGRATION_TO_CALLBACK})
            raise InputError(
                f"--report-to {name} is no tracker.{did_you_mean(name, known)} Choose from {listing(known, 20)}."
            )
        self.name, self._callback, self._state = name, INTEGRATION_TO_CALLBACK[name](), TrainerState()
        # Left to set up its devices, TrainingArguments would reset Accelerate under the model that is training.
        arguments = TrainingArguments(
            str(context.folder), run_name=run_name, accelerator_config={"use_configured_state": True}
        )
        self._given = (arguments, self._state, TrainerControl())
        self._callback.on_init_end(*self._given, model=None)
        self._callback.on_train_begin(*self._given, model=None)

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._state.global_step = step
        logs = {name.removeprefix("train/").replace("/", "_"): value for name, value in values.items()}
        self._callback.on_log(*self._given, logs=logs, model=None)

    def finish(self) -> None:
        self._callback.on_train_end(*self._given, model=None)


def _project_variable(name: str) -> str:
    return "COMET_PROJECT_NAME" if name == "comet_ml" else f"{name.upper()}_PROJECT"


def _all_installed() -> list[str]:
    from accelerate.tracking import get_available_trackers

    return [str(tracker) for tracker in get_available_trackers()]
