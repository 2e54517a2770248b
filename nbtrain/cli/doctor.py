"""`nbtrain doctor`: train and predict on each device, through the same processes as any run, with no network."""

import contextlib
import importlib.util
import io
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from nbtrain.api import functions
from nbtrain.api.run import Run
from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed, counted
from nbtrain.core.text import size_text, without_escapes
from nbtrain.data import limits
from nbtrain.engines.registry import ENGINES, get_engine
from nbtrain.kernels_support.execution import gpus
from nbtrain.kernels_support.execution.launch import versions
from nbtrain.kernels_support.execution.remote import environment
from nbtrain.kernels_support.execution.remote.connection import Connection, python_advice
from nbtrain.kernels_support.serving.model_client import end_servers
from nbtrain.training.fast_paths import outcomes

_PROBES = "nbtrain.models.probes"
_KINDS = {"apple": "fruit", "pear": "fruit", "plum": "fruit", "dog": "animal", "cat": "animal", "fox": "animal"}
_FILLERS = ("the", "a", "one", "this", "that", "my", "our", "her", "his", "your")
_ROWS = pd.DataFrame(
    [
        (f"{first} {second} {noun}", noun, kind)
        for first in _FILLERS
        for second in _FILLERS
        for noun, kind in _KINDS.items()
    ],
    columns=["text", "noun", "label"],
)
_QUEUE_SECONDS, _TRAINING_SECONDS = 10, 300

Trial = Callable[[Path, str], Run]
"""From the folder of the models and a device to a run that has trained and answered rightly."""


class _Busy(Exception):
    pass


def examine() -> None:
    """Print the report. Raises RunFailed after any fault."""
    print(f"{platform.platform()}, {os.cpu_count()} cores, {size_text(limits.memory_bytes())} of memory")
    print(", ".join(f"{name} {version}" for name, version in versions()))
    installed = [name for name in ENGINES if all(map(importlib.util.find_spec, get_engine(name).requires))]
    print(f"Engines: {', '.join(installed) or 'none'}", flush=True)
    if not installed:
        raise RunFailed('No engine is installed. In nbtrain\'s source folder, run: pip install ".[finetune]"')
    with _own_folder() as folder:
        results = [_try(name, trial, folder, device) for name, trial, device in _trials(installed, folder)]
    if "finetune" in installed:
        print("\n".join(outcomes.table()))
    if faults := results.count(False):
        raise RunFailed(f"Found {counted(faults, 'fault')}. Paste all of this into a bug report if the fix is unclear.")
    print("No faults were found.")


def examine_remote(host: str) -> None:
    """Set up another machine as a first run of %finetune would, and print its report."""
    said = [""]

    def tell(line: str) -> None:
        if line != said[-1]:
            said.append(line)
            print(line, flush=True)

    with Connection(host) as connection:
        if (minor := connection.python_minor) != sys.version_info[1]:
            print(f"note: its Python is 3.{minor}, so it cannot run your functions. {python_advice()}")
        made = connection.ask_and_listen("set_up", tell, **environment.wanted("torch", ["finetune"], minor))
        print(f"On {host}, with {without_escapes(made['python'])}", flush=True)
        if connection.ask_and_listen("doctor", tell, python=made["python"]):
            raise RunFailed(f"{host} has a fault.")


def _trials(installed: list[str], folder: Path) -> Iterator[tuple[str, Trial, str]]:
    found = len(gpus.visible_gpus())
    if "finetune" in installed:
        devices = helper_process.call(f"{_PROBES}:describe_devices", found)
        helper_process.call(f"{_PROBES}:build_models", folder, sorted({*_FILLERS, *_KINDS, *_KINDS.values()}))
        for device, description in devices.items():
            print(f"PyTorch on {device} ({description})", flush=True)
            yield "a classifier", _classifier, device
            yield "a language model with LoRA", _language_model, device
    if "widedeep" in installed:
        usable = found if found and gpus.are_usable() else 0
        for device in ("cpu", *(f"cuda:{number}" for number in range(usable))):
            print(f"TensorFlow on {device}", flush=True)
            yield "a click model", _click_model, device
        if found and not usable:
            print(f"  note: {gpus.ADVICE}")


def _try(name: str, trial: Trial, folder: Path, device: str) -> bool:
    began = time.monotonic()
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # A launch says what it chose, which is noise here.
            precision = trial(folder, device).options.get("precision", "fp32")
    except _Busy as reason:
        print(f"  not tried: {name}. {reason}", flush=True)
    except (InputError, RunFailed, TimeoutError) as error:
        print(f"  FAULT: {name}. {without_escapes(str(error))}", flush=True)
        return False
    else:
        print(f"  ok: {name} learned and answered in {precision}, in {time.monotonic() - began:.0f} s", flush=True)
    finally:
        end_servers()
    return True


def _classifier(folder: Path, device: str) -> Run:
    options = {"model": folder / "encoder", "max_steps": 40, "lr": 3e-3, "eval_every": 40}
    run = _trained("finetune", _ROWS[["text", "label"]], device, **options)
    _require(run.predict(["my our plum", "a the fox"])["prediction"].tolist(), ["fruit", "animal"])
    return run


def _language_model(folder: Path, device: str) -> Run:
    options = {"model": folder / "decoder", "max_steps": 60, "lr": 1e-2, "eval_every": 60}
    texts = (_ROWS["text"] + " " + _ROWS["label"]).to_frame("text")
    run = _trained("finetune", texts, device, task="lm", line_by_line=True, lora=8, batch_size=16, **options)
    replies = run.generate(["my our plum", "a the fox"], max_new_tokens=3, do_sample=False)
    _require([reply.strip() for reply in replies], ["fruit", "animal"])
    return run


def _click_model(folder: Path, device: str) -> Run:
    rows = _ROWS[["noun"]].assign(clicked=(_ROWS["label"] == "fruit").astype(int))
    run = _trained("widedeep", rows, device, max_steps=100, batch_size=32)
    _require(run.predict(pd.DataFrame({"noun": ["plum", "fox"]}))["prediction"].round().tolist(), [1, 0])
    return run


def _trained(engine: str, rows: pd.DataFrame, device: str, **options: object) -> Run:
    run: Run = functions.start(engine, {"data": rows, "device": device, "fresh": True, **options})
    try:
        with contextlib.suppress(TimeoutError):
            return run.wait(_QUEUE_SECONDS)
        if run.status == "queued":
            raise _Busy("Another run or program is using the GPU.")
        return run.wait(_TRAINING_SECONDS)
    except RunFailed as error:
        last_lines = run.logs().strip().splitlines()[-15:]
        raise RunFailed("\n    ".join([str(error), *(line for line in last_lines if line not in str(error))])) from None
    finally:
        run.stop()


def _require(answers: list[object], expected: list[object]) -> None:
    if answers != expected:
        raise RunFailed(f"It trained, but answered {answers} in place of {expected}.")


@contextlib.contextmanager
def _own_folder() -> Iterator[Path]:
    """The trials leave no run, no entry in the sidebar and no waiting process behind."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="nbtrain-doctor-", ignore_cleanup_errors=True) as folder:
        os.environ |= {"NBTRAIN_DIR": f"{folder}/runs", "XDG_STATE_HOME": folder, "NBTRAIN_SPARE_DIR": folder}
        os.environ["HF_HUB_OFFLINE"] = "1"
        try:
            yield Path(folder)
        finally:
            os.environ.clear()
            os.environ |= before
