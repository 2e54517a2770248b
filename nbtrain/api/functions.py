"""The public functions. Magics and the command line come through here too."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import pandas as pd

from nbtrain.api import notebook
from nbtrain.api.model import SavedModel, open_saved
from nbtrain.api.notices import launch_notes
from nbtrain.api.run import Run
from nbtrain.core.errors import InputError, OtherEngine, checking_keywords, listing
from nbtrain.core.flags import with_config
from nbtrain.core.options import Option, Switch, Text, convert_given, declared, flag_of, option
from nbtrain.core.text import figure, say, size_text
from nbtrain.data.findings import Findings, Report
from nbtrain.data.sources import Source
from nbtrain.engines.base import Engine
from nbtrain.engines.registry import ENGINES, add_engine, engine_names, get_engine
from nbtrain.engines.table.engine import TableEngine
from nbtrain.kernels_support.execution.launch import finished_run, launch, prepare, with_plan
from nbtrain.kernels_support.execution.remote import copies, departure
from nbtrain.kernels_support.serving.model_client import end_servers
from nbtrain.kernels_support.serving.remote_model import end_link
from nbtrain.kernels_support.store import catalog, housekeeping, own_engines
from nbtrain.kernels_support.store.command_lines import line_with
from nbtrain.kernels_support.store.stored_options import with_runs_found
from nbtrain.models import revisions
from nbtrain.models.memory_plan import DoesNotFit
from nbtrain.training.evaluation import is_lower_better, own_is_lower_better
from nbtrain.training.options import RUN_PREFIX


class RunName(Text):
    def convert(self, value: Any) -> str:
        name = super().convert(value).strip()
        if not name or len(name) > 100 or name[0] in ".-" or not name.isprintable() or "/" in name or "\\" in name:
            raise ValueError(
                f"{name!r} will not do. A name has up to 100 characters, no slashes, and no leading dot or dash."
            )
        return name


@dataclass(frozen=True, kw_only=True)
class ConfigFile:
    config: str | None = option(
        None, Text("FILE"), "Read flags from a YAML file. Those given beside it win.", group="Run"
    )


@dataclass(frozen=True, kw_only=True)
class Controls(ConfigFile):
    name: str | None = option(
        None, RunName("NAME"), "The run's name. An earlier run of that name gets a suffix.", group="Run"
    )
    wait: bool = option(False, Switch(), "Return only when the run has ended.", group="Run")
    fresh: bool = option(
        False, Switch(), "Train anew even if an earlier run had the same options and data.", group="Run"
    )
    check: bool = option(False, Switch(), "Train nothing, and return a report on the data.", group="Run")
    panel: bool = option(True, Switch(), "Show the live panel in a notebook.", group="Run")


def all_options(engine: Engine) -> dict[str, Option]:
    return declared(engine.options, Controls)


def start(engine_name: str, given: Mapping[str, Any]) -> Any:
    """Start a run and return it or, with `check`, return a report on the data."""
    departure.forget_machines()
    engine = get_engine(engine_name)
    values = convert_given(all_options(engine), with_config(all_options(engine), given))
    controls = Controls(**{name: values.pop(name) for name in declared(Controls) if name in values})
    try:
        options, findings = checked(engine, values, thorough=controls.check)
    except OtherEngine as other:
        return start(
            other.engine, handed_over(other, values) | {name: getattr(controls, name) for name in declared(Controls)}
        )
    except InputError as error:
        if controls.check or controls.fresh or not (folder := finished_run(engine, values, controls.name)):
            raise
        say(f"This line has its finished run. A new one would be refused: {str(error).splitlines()[0]}")
        return _shown(Run(folder), controls, [])
    if controls.check:
        departure.require_suitable(options, prepare(engine, options).inputs)
        engine.check_models(options, values.keys())
        findings.pending = with_plan(engine, options, findings)
        return Report(**vars(findings))
    try:
        folder, messages = launch(
            engine,
            options,
            values,
            findings,
            name=controls.name,
            fresh=controls.fresh,
            origin=notebook.origin(),
        )
    except DoesNotFit as error:
        line = f"\n{line_with(engine_name, values | error.changes)}" if error.changes else ""
        raise InputError(f"{error}{line}") from None
    for message in (*messages, *launch_notes(folder, findings)):
        say(message)
    return _shown(Run(folder), controls, findings.choices)


def _shown(run: Run, controls: Controls, choices: list[str]) -> Run:
    if controls.panel and notebook.is_present():
        notebook.show(run.panel())
    elif choices:
        say(f"Chose {' '.join(choices)}")
    return run.wait() if controls.wait else run


def handed_over(other: OtherEngine, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for the engine that takes the data instead."""
    values = {name: value for name, value in values.items() if name not in other.replaced}
    if foreign := [flag_of(name) for name in values if name not in declared(get_engine(other.engine).options)]:
        raise InputError(f"{other} That takes no {listing(foreign)}: leave it out, or see %{other.engine} --help.")
    say(f"{other.reason}, so this runs {other.line}.")
    return values | other.options


def checked(engine: Engine, values: Mapping[str, Any], *, thorough: bool) -> tuple[Any, Findings]:
    notebook.share_token()
    given = engine.options(**with_runs_found(declared(engine.options), values))
    given = replace(given, has_gpu=departure.expects_gpu(given))
    revisions.request(given)
    options, findings = engine.examine(given, thorough=thorough)
    if options.keep_overlap and not (isinstance(options.eval, Source) or options.test or options.shaping_columns):
        raise InputError(
            "--keep-overlap is for rows that --eval or --test shares with DATA. Name that data, or leave it out."
        )
    findings.warnings += options.ignored_settings()
    return options, findings


def finetune(data: Any = None, **options: Any) -> Any:
    """Fine-tune a Hugging Face model in the background, and return its `Run` at once.

    The keywords are the flags of `%finetune --help`, with underscores. With `check=True`, nothing is
    trained and the result is a report on the data.
    """
    return start("finetune", {"data": data, **options})


def rlhf(data: Any = None, **options: Any) -> Any:
    """Tune a chat model on preferences in the background, and return its `Run` at once.

    The keywords are the flags of `%rlhf --help`, with underscores.
    """
    return start("rlhf", {"data": data, **options})


def widedeep(data: Any = None, **options: Any) -> Any:
    """Train a wide & deep click model in the background, and return its `Run` at once.

    The keywords are the flags of `%widedeep --help`, with underscores.
    """
    return start("widedeep", {"data": data, **options})


def caption(data: Any = None, **options: Any) -> Any:
    """Train an image captioner in the background, and return its `Run` at once.

    The keywords are the flags of `%caption --help`, with underscores.
    """
    return start("caption", {"data": data, **options})


def nmt_compress(data: Any = None, **options: Any) -> Any:
    """Train or load a translator and compress it in the background, and return its `Run` at once.

    The keywords are the flags of `%nmt_compress --help`, with underscores.
    """
    return start("nmt_compress", {"data": data, **options})


def register_engine(engine: Engine | type[Engine]) -> Callable[..., Any]:
    """Add an engine of your own, and return its function. That is also `nbtrain.NAME`, and `%NAME` its magic."""
    nbtrain = sys.modules["nbtrain"]
    kind = engine if isinstance(engine, type) else type(engine)
    if not issubclass(kind, Engine):
        raise InputError(f"register_engine takes a subclass of nbtrain.engines.table.TableEngine, not {kind.__name__}.")
    wanted = ("name", "summary", "measures" if issubclass(kind, TableEngine) else "exporter")
    if missing := [*sorted(kind.__abstractmethods__), *(one for one in wanted if not hasattr(kind, one))]:
        raise InputError(f"The engine {kind.__name__} lacks {listing(missing)}. Add them to its class.")
    if inspect.signature(kind).parameters:
        raise InputError(f"Workers make {kind.__name__} without arguments. Turn those of its __init__ into options.")
    for measure in getattr(kind, "measures", ()):
        if own_is_lower_better(measure, None) and not is_lower_better(measure):
            raise InputError(
                f"The measure {measure} would be maximised. Name it loss_{measure} if lower is better, "
                f"or else {measure}_score."
            )
    name, is_own = kind.name, kind.name in set(engine_names()) - ENGINES.keys()
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or (
        not is_own and (hasattr(nbtrain, name) or notebook.has_magic(name))
    ):
        raise InputError(f"An engine cannot be named {name!r}. Give it a new name of small letters, digits and _.")
    add_engine(kind())

    def function(data: Any = None, **options: Any) -> Any:
        return start(name, {"data": data, **options})

    function.__name__, function.__doc__ = name, f"{kind.summary} The keywords are the flags of `%{name} --help`."
    setattr(nbtrain, name, function)
    notebook.renew_magics()
    return function


@checking_keywords
def open_run(name: str | os.PathLike[str]) -> Run:
    """Return the run with this name, or in this folder."""
    folder = catalog.find_run(name)
    catalog.remember_root(folder.path.parent)
    folder.keep_inputs_private()
    with suppress(InputError):
        copies.reconnect(folder)
    # In a notebook, the stored source would take the place of the file that the user goes on editing.
    if folder.record()["engine"] not in engine_names() and not notebook.is_present():
        with suppress(InputError):  # A run that is not trusted must still open, so that it can be.
            if file := own_engines.stored_file(folder):
                own_engines.load_engine(file)
    return Run(folder)


@checking_keywords
def runs() -> pd.DataFrame:
    """Return the runs in this notebook's runs folder, newest first, indexed by name."""
    rows = []
    for folder, record in reversed(catalog.list_runs(catalog.runs_root())):
        headline, options = folder.headline(), record["options"]
        rows.append(
            {
                "name": record["name"],
                "engine": record["engine"],
                "status": folder.state()["status"],
                "result": f"{headline[0]} {figure(headline[1])}" if headline else "",
                "data": options.get("data"),
                "model": options.get("model") or "",
                "started": datetime.fromtimestamp(round(record["created"])),
                "disk_mb": round(housekeeping.disk_use(folder.path) / 1e6, 1),
            }
        )
    return pd.DataFrame(
        rows, columns=["name", "engine", "status", "result", "data", "model", "started", "disk_mb"]
    ).set_index("name")


@checking_keywords
def playground(model: Any, *, trust_remote_code: bool = False) -> Any:
    """Return a panel for trying a run, a hub model or a model folder, with no training."""
    if isinstance(model, Run):
        return model.playground()
    text = str(model)
    name, _, variant = text.removeprefix(RUN_PREFIX).partition("/")
    if text.startswith(RUN_PREFIX) or any(
        record["name"] == name for _, record in catalog.list_runs(catalog.runs_root())
    ):
        return open_run(name).playground(variant=variant or None)
    return open_model(model, trust_remote_code=trust_remote_code).playground()


@checking_keywords
def open_model(path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> SavedModel:
    """Return an exported folder or a hub model, to predict with where there is no run."""
    notebook.share_token()
    return open_saved(path, trust_remote_code)


def remove_runs(*names: str) -> None:
    for folder in dict.fromkeys([catalog.find_run(name) for name in names]):
        end_servers(f"{folder.path}/")  # First, since a Windows drive removes nothing that is open.
        end_link(folder)
        for note in copies.remove_everywhere(folder):
            say(note)


def cache_size() -> str:
    return size_text(housekeeping.disk_use(*housekeeping.cached(catalog.runs_root())))


def clear_cache() -> str:
    return f"Removed {size_text(housekeeping.clear_cache(catalog.runs_root()))} of cached tokens and features."
