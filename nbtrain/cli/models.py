"""nbtrain predict, evaluate and export, on a run or an export."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.api import functions
from nbtrain.api.functions import ConfigFile
from nbtrain.api.model import SavedModel
from nbtrain.api.notices import with_caveats_told
from nbtrain.api.predict import predict_to_file, with_reading
from nbtrain.api.run import Run
from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.flags import Word, flags_help, parse_flags, wants_help, with_config
from nbtrain.core.options import (
    Integer,
    Names,
    Number,
    Settings,
    Switch,
    Text,
    convert_given,
    declared,
    option,
    redeclared,
)
from nbtrain.data.writing import table_target
from nbtrain.kernels_support.store import catalog
from nbtrain.kernels_support.store.housekeeping import require_unneeded
from nbtrain.training.options import RUN_PREFIX, Options

_READING = ("encoding", "sep", "header")


@dataclass(frozen=True, kw_only=True)
class _Opening(ConfigFile):
    variant: str | None = option(None, Text("NAME"), "Which of several models to use.", group="Model")
    live: bool = option(False, Switch(), "Use a run's weights as they are now, without waiting.", group="Model")
    trust_remote_code: bool = option(False, Switch(), "Let an export or a hub model run its own code.", group="Model")


@dataclass(frozen=True, kw_only=True)
class _Reading(_Opening):
    data: str | None = option(
        None, Text("DATA"), "A file, folder or glob, hf://owner/dataset or sample:NAME.", group="Data"
    )
    encoding: str | None = redeclared(Options, "encoding")
    sep: str | None = redeclared(Options, "sep")
    header: bool | None = redeclared(Options, "header")


@dataclass(frozen=True, kw_only=True)
class _Evaluate(_Reading):
    corpus: str | None = option(None, Text("DATA"), "The passages that the queries search.", group="Data")


@dataclass(frozen=True, kw_only=True)
class _Predict(_Reading):
    out: str | None = option(None, Text("FILE"), "The file to write: .parquet, .jsonl or .csv.", group="Data")
    keep: list[str] | None = option(
        None, Names("COLUMN,..."), "Input columns to carry over, or '*' for all.", group="Data"
    )
    threshold: float | None = option(None, Number(min=0, max=1), "Abstain below this confidence.", group="Model")
    top_k: int | None = option(None, Integer(), "Also give the best N answers.", group="Model")
    max_new_tokens: int | None = option(None, Integer(), "The longest text to write, in tokens.", group="Model")
    decoding: dict[str, Any] | None = option(
        None, Settings(), "Any other keyword of predict, as in num_beams=4.", group="Model"
    )


@dataclass(frozen=True, kw_only=True)
class _Export(_Opening):
    out: str | None = option(None, Text("FOLDER"), "The folder to write, if it is not given after MODEL.", group="Data")
    format: str | None = option(
        None, Text("NAME"), "transformers, adapter, onnx, gguf, or the engine's own.", group="Model"
    )
    dtype: str | None = option(None, Text("NAME"), "float32, bfloat16 or float16.", group="Model")
    quantization: str | None = option(
        None, Text("NAME"), "int8 for onnx, q8_0 for gguf, or CTranslate2's.", group="Model"
    )
    check: bool = option(True, Switch(), "Run the export in its own runtime beside the model.", group="Evaluation")
    check_data: str | None = option(
        None, Text("DATA"), "Check on these rows. Default: the run's evaluation rows.", group="Evaluation"
    )
    check_rows: int | None = option(None, Integer(), "How many rows to check on.", group="Evaluation")


COMMANDS: dict[str, tuple[type, str, str]] = {
    "predict": (_Predict, "MODEL DATA --out FILE", "Predict a table of any size into a file."),
    "evaluate": (_Evaluate, "MODEL DATA", "Print the metrics on labelled data."),
    "export": (_Export, "MODEL FOLDER", "Write a model for deployment, check it and describe it."),
}


def run_command(command: str, words: list[Word]) -> None:
    kind, arguments, summary = COMMANDS[command]
    options, second = declared(kind), "out" if command == "export" else "data"
    if wants_help(words):
        about = f"{summary} MODEL is a run, as NAME or NAME/variant, or an export."
        print("\n".join([f"nbtrain {command} {arguments} [flags]", "", about, *flags_help(options)]))
        return
    if not words or words[0].is_flag:
        raise InputError(f"Give the model first: nbtrain {command} {arguments}.")
    given = convert_given(options, with_config(options, parse_flags(words[1:], options, positional=second)))
    if second not in given or (command == "predict" and "out" not in given):
        raise InputError(f"Something is missing. The form is: nbtrain {command} {arguments}.")
    if command == "predict":
        require_unneeded([table_target(given["out"]).resolve()])
    model, which = _opened(words[0].value, given)
    if command == "export":
        print(model.export(given.pop("out"), **which, **given))
        return
    data = (model._engine.inputs if command == "predict" else model._labelled)(_named(given.pop("data")))
    if "corpus" in given:
        data = model._engine.with_corpus(data, _named(given.pop("corpus")))
    served = model._model(which.get("live", False), which["variant"])
    served = with_reading(served, {name: given.pop(name) for name in _READING if name in given})
    if command == "predict":
        out, keep, decoding = given.pop("out"), given.pop("keep", []), given.pop("decoding", {})
        predict_to_file(served, data, out, keep, decoding | given)
    else:
        metrics = with_caveats_told(served.call("evaluate", data))
        print(json.dumps({name: None if _is_nan(value) else value for name, value in metrics.items()}, indent=2))


def _opened(text: str, given: dict[str, Any]) -> tuple[Run | SavedModel, dict[str, Any]]:
    """Return the model, and the keywords that choose among its weights.

    A folder comes before a run of the same name.
    """
    variant, live, trusted = given.pop("variant", None), given.pop("live", False), given.pop("trust_remote_code", False)
    name, _, part = text.removeprefix(RUN_PREFIX).partition("/")
    names = [record["name"] for _, record in catalog.list_runs(catalog.runs_root())]
    if Path(text, "run.json").exists():
        return functions.open_run(text), {"variant": variant, "live": live}
    if text.startswith(RUN_PREFIX) or (name in names and not any(Path(text).glob("**/nbtrain*.json"))):
        return functions.open_run(name), {"variant": variant or part or None, "live": live}
    if "/" not in text and not Path(text).is_dir():
        raise InputError(f"There is no run or folder {text}.{did_you_mean(text, names)} nbtrain runs lists the runs.")
    if live:
        raise InputError(f"--live is for a run that is training, and {text} is not a run.")
    return functions.open_model(text, trust_remote_code=trusted), {"variant": variant}


def _named(data: str) -> str | Path:
    """Return the source as a path, so that a misspelt file is never taken for a text to predict."""
    return data if data.startswith(("sample:", "hf://")) else Path(data)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
