"""Create a run or recognise an existing one, and set a supervisor going."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from nbtrain.core import migrate, trust
from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import digest, new_folder, remove_folder, write_bytes, write_json
from nbtrain.core.options import convert_given, declared, flag_of
from nbtrain.engines.base import Engine
from nbtrain.engines.registry import framework_of, get_engine
from nbtrain.kernels_support.execution import planning, room
from nbtrain.kernels_support.execution.environment import KEPT_VARIABLES
from nbtrain.kernels_support.execution.gpus import check_placement
from nbtrain.kernels_support.store import catalog, earlier_runs, identity, relocation, signatures
from nbtrain.kernels_support.store.event_log import FROM_SCRATCH, EventWriter
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.kernels_support.store.stored_options import Stored, restore, store
from nbtrain.models.revisions import superseded
from nbtrain.training.placement import gpu_count

_PACKAGES = (
    "nbtrain",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "bitsandbytes",
    "deepspeed",
    "timm",
    "sentencepiece",
    "sacrebleu",
    "ctranslate2",
    "tensorflow",
    "keras",
    "numba",
    "pandas",
    "numpy",
)
_SHOWING = ("report_to", "show_slot")
"""Options that change no result, and act only while a run trains."""


def launch(
    engine: Engine,
    options: Any,
    given: Mapping[str, Any],
    choices: list[str],
    *,
    name: str | None,
    fresh: bool,
    origin: Mapping[str, str],
    takes_turns: bool = False,
) -> tuple[RunFolder, list[str]]:
    """The run that these options identify, going or done, and what the user should be told about it.

    `given` are the options that the user typed, and `options` those after inference. `origin` says which
    notebook and cell asked, and `takes_turns` that the run must not share the CPU with others of its kind.
    """
    stored = prepare(engine, options)
    kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    started = {
        "origin": {**origin, "folder": str(Path.cwd()), "python": sys.executable, "variables": kept},
        "takes_turns": takes_turns,
    }
    root, declarations = catalog.runs_root(), declared(engine.options)
    typed = {key: value for key, value in given.items() if declarations[key].identifies and key not in stored.inputs}
    line = digest([engine.name, name, typed])
    with catalog.changing(root):
        catalog.remember_root(root)
        runs = catalog.list_runs(root)
        for folder, _ in runs:
            folder.keep_inputs_private()
        same = [] if fresh else [run for run in reversed(runs) if run[1].get("identity") == line]
        if found := identity.find_same(stored, same):
            folder, record = found
            renamed = _name(folder, name)
            with suppress(OSError):
                relocation.settle(folder)
                folder.update_record(**started)
                _vouch_for(folder, stored)
            placement = {key: stored.options[key] for key, option in declarations.items() if not option.identifies}
            return folder, [_pick_up(folder, placement, stored), *renamed, *_revision_notes(record)]
        room.require_fit(engine, options, names_model="model" in given)
        default = catalog.free_name(_stem(stored.options["data"], engine.name), {record["name"] for _, record in runs})
        record = {
            "format": migrate.RUN_FORMAT,
            "engine": engine.name,
            "name": default,
            "created": time.time(),
            "identity": line,
            "given": {key: typed.get(key, stored.options[key]) for key in given if declarations[key].identifies}
            | ({"name": name} if name else {}),
            "root": str(root),
            "fresh": fresh,
            "choices": choices,
            "headline": engine.headline(options),
            **started,
            "options": stored.options,
            "began_with": identity.arithmetic(stored.options),
            "inputs": stored.inputs,
            "stages": planning.plan(engine, options, stored.options, stored.inputs),
            "versions": dict(versions()),
            "revisions": {},
            "changed": {},
        }
        folder = RunFolder(root / f"{_slug(name or default)}-{secrets.token_hex(3)}")
        with new_folder(folder.path) as scratch:
            stored.write_contents(scratch)
            write_json(scratch / "run.json", record)
            # A Windows drive renames no folder with an open file in it, so the lock is taken only afterwards.
            RunFolder(scratch).write_state("running", launcher=os.getpid())
        folder.keep_inputs_private()
        signatures.sign_own(folder, stored.options, stored.contents)
        _start(folder, folder.claim())
        borrowed = (earlier_runs.unfinished_note(one) for one in stored.inputs.values() if "run" in one)
        return folder, [*filter(None, borrowed), *_name(folder, name)]


def _vouch_for(folder: RunFolder, stored: Stored) -> None:
    """The line has brought the same functions, so they take the place of stored ones that nobody here has signed."""
    for name, content in stored.contents.items():
        path = folder.path / name
        if name.endswith(signatures.FUNCTION_FILES) and path.exists() and not trust.is_signed(path.read_bytes()):
            write_bytes(path, content)
    folder.keep_inputs_private()
    signatures.sign_own(folder, stored.options, stored.contents)


def prepare(engine: Engine, options: Any) -> Stored:
    """All of a launch that can fail before anything is written, which `--check` goes through too."""
    engine.require_packages(options)
    _check_placement(engine, options)
    return store(engine, options, catalog.runs_root())


def _check_placement(engine: Engine, options: Any) -> None:
    may_share = framework_of(engine.name) == "tensorflow"
    if options.slurm and 0 < gpu_count(options.slurm) < options.procs and not may_share:
        raise InputError(
            f"--procs {options.procs} needs a GPU each. Ask --slurm for gpus={options.procs}, or lower it."
        )
    if not options.hosts and not options.slurm:
        check_placement(options.device, options.procs, may_share=may_share)
    if options.slurm and not shutil.which("srun") and "NBTRAIN_SLURM_CLUSTER" not in os.environ:
        raise InputError("--slurm needs Slurm's sbatch and srun on PATH. Run the notebook on a machine that has them.")


def resume(folder: RunFolder, changes: Mapping[str, Any]) -> list[str]:
    """Returns what the user should be told."""
    with catalog.changing(folder.path.parent):
        catalog.remember_root(folder.path.parent)
        return _resume(folder, convert_given(declared(get_engine(folder.record()["engine"]).options), changes))


def _resume(folder: RunFolder, changes: Mapping[str, Any]) -> list[str]:
    record, status = folder.record(), folder.state()["status"]
    engine = get_engine(record["engine"])
    declarations = declared(engine.options)
    if fixed := [name for name in changes if not declarations[name].changeable]:
        allowed = [name for name, option in declarations.items() if option.changeable]
        raise InputError(
            f"resume cannot change {listing(fixed)}: start a new run for that. It can change {listing(allowed, 30)}."
        )
    if status in (*ACTIVE, "done") and not changes:
        return []
    if status in ACTIVE:
        raise InputError(f"{record['name']} is still {status}. Stop it first, then resume it with the changes.")
    restored = restore(engine, folder, with_functions=False)
    replace(restored, **changes)  # A change that is a mistake is refused, even if it would have no effect.
    amendment = planning.amend(folder, engine, restored, changes)
    if status == "done" and not amendment.reopened:
        return amendment.notes
    changes = amendment.implied | amendment.changes
    if changes.get("slurm") and "procs" not in changes:
        changes["procs"] = max(gpu_count(changes["slurm"]), 1)
    options = replace(restored, **changes)
    signatures.require_for_resuming(folder)
    identity.check_data_unchanged(folder)
    identity.check_models_unchanged(folder)
    identity.check_linked_unchanged(engine, options, folder)
    engine.require_packages(options)
    _check_placement(engine, options)
    descriptor = folder.claim()
    try:
        relocation.settle(folder)
        values = folder.record()["options"] | changes
        stages = planning.plan(engine, options, values, record["inputs"])
        if amendment.reopened:
            _reopen(folder, amendment.reopened)
        has_progress = any(folder.path.glob("stages/*/checkpoints/[!.]*"))
        changed = {name: value for name, value in amendment.changes.items() if declarations[name].identifies}
        if changed or (has_progress and identity.arithmetic(values) != identity.arithmetic(record["options"])):
            # What was trained under two sets of options is no other run's stage.
            for stage in stages:
                stage["key"] = (folder.result(stage["name"]) or {"key": secrets.token_hex(10)})["key"]
            folder.update_record(stages=stages, changed=record["changed"] | changed)
        folder.update_record(options=values)
        signatures.sign_settings(folder)
    except BaseException:
        os.close(descriptor)
        raise
    _start(folder, descriptor)
    return amendment.notes


def _reopen(folder: RunFolder, reopened: str) -> None:
    names = [stage["name"] for stage in folder.record()["stages"]]
    folder.write_state("stopped")  # Should this be cut short, the run does not pass for done.
    with EventWriter(folder.events) as log:
        for name in reversed(names[names.index(reopened) + 1 :]):
            remove_folder(folder.stage(name))
            log.rewind(name, FROM_SCRATCH)
    (folder.stage(reopened) / "done.json").unlink(missing_ok=True)


def _revision_notes(record: Mapping[str, Any]) -> list[str]:
    return [
        f"{record['name']} started from {model} at revision {record['revisions'][model][:8]}, and that model is now at "
        f"{commit[:8]}. --fresh would start from the new one."
        for model, commit in superseded(record["revisions"]).items()
        if not (record["options"].get("revision") and model == record["options"]["model"])
    ]


def _pick_up(folder: RunFolder, placement: Mapping[str, Any], stored: Stored) -> str:
    record, status = folder.record(), folder.state()["status"]
    changed = ", ".join(f"{option}={value}" for option, value in record["changed"].items())
    name = record["name"] + (f" (resumed with {changed})" if changed else "")
    if status == "done":
        shown = [flag_of(key) for key in _SHOWING if placement.get(key) not in (None, record["options"].get(key))]
        purpose = f", with {listing(shown)}" if shown else ""
        return f"{name} has already trained this, so here it is. --fresh would train it again{purpose}."
    if status in ACTIVE:
        return f"{name} is already {status} with these options and data, so this attaches to it."
    # The same content may now lie at another path.
    moved = {key: new | {"key": record["inputs"][key]["key"]} for key, new in stored.inputs.items() if "files" in new}
    folder.update_record(inputs=record["inputs"] | moved)
    _resume(folder, placement)
    return f"Resuming {name}, which had {status}. --fresh would start over."


def _name(folder: RunFolder, name: str | None) -> list[str]:
    moved = name and catalog.give_name(folder, name)
    return [f"The earlier run called {name} is now {moved}."] if moved else []


def _start(folder: RunFolder, descriptor: int) -> None:
    """The supervisor inherits the held lock, so there is no moment at which the run looks dead."""
    try:
        folder.clear_stop()
        (folder.path / "slurm" / "claim.json").unlink(missing_ok=True)  # A job that is still queued loses the run.
        folder.write_state("running")
        folder.logs.mkdir(exist_ok=True)
        with (folder.logs / "0-supervisor.log").open("ab") as log:
            starter = subprocess.Popen(
                [sys.executable, "-P", "-m", "nbtrain.kernels_support.execution", str(folder.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                start_new_session=True,
            )
    finally:
        os.close(descriptor)
    threading.Thread(target=starter.wait, daemon=True).start()


def _stem(data: str, engine: str) -> str:
    path = Path(data.removeprefix("sample:"))
    stem = path.name.split(".")[0]
    if path.parent.name and (stem.lower() in ("train", "data", "input", "valid", "") or "*" in stem):
        stem = path.parent.name
    return engine if data.startswith("the ") or not re.search(r"\w", stem) else _slug(stem)


def _slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text).strip("-")[:40] or "run"


def versions() -> Iterable[tuple[str, str]]:
    yield "python", sys.version.split()[0]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield package, metadata.version(package)
