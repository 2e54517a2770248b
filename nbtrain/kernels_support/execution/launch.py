"""Create a run or recognise an existing one, and set a supervisor going."""

import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from nbtrain.core import migrate, trust
from nbtrain.core.errors import InputError, RunFailed, listing
from nbtrain.core.files import digest, new_folder, remove_folder, write_bytes, write_json
from nbtrain.core.options import convert_given, declared, flag_of
from nbtrain.data import limits
from nbtrain.data.findings import Findings
from nbtrain.engines.base import Engine
from nbtrain.engines.registry import framework_of, get_engine
from nbtrain.kernels_support.execution import children, gpus
from nbtrain.kernels_support.execution.children import KEPT_VARIABLES
from nbtrain.kernels_support.execution.gpus import check_placement
from nbtrain.kernels_support.execution.remote import copies, departure
from nbtrain.kernels_support.execution.remote.downloads import OWN_LOG
from nbtrain.kernels_support.store import catalog, identity, models, own_engines, signatures
from nbtrain.kernels_support.store.event_log import FROM_SCRATCH, EventWriter
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder, settle
from nbtrain.kernels_support.store.stored_options import Stored, restore, store
from nbtrain.models import memory_plan
from nbtrain.models.checks import read_config, require_trainable, saved_model
from nbtrain.models.memory import Lengths, Machine
from nbtrain.models.revisions import superseded
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.placement import gpu_count
from nbtrain.training.stage import Stage

_LENGTHS = ("epochs", "episodes", "max_steps")
_EXTENDING = (*_LENGTHS, "max_time", "patience")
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


@dataclass
class Amendment:
    changes: dict[str, Any] = field(default_factory=dict)
    """Those of the user's that some stage will still act on."""
    implied: dict[str, Any] = field(default_factory=dict)
    """Old limits that have to make way for them."""
    reopened: str | None = None
    """The first finished stage that trains on. All after it start over."""
    notes: list[str] = field(default_factory=list)


def amend(folder: RunFolder, engine: Engine, options: Any, changes: Mapping[str, Any]) -> Amendment:
    """`options` are the run's so far."""
    declarations, amendment = declared(engine.options), Amendment()
    stages = [stage for stage in engine.stages(options) if stage.variants]
    chain = [stage for stage in stages if not stage.after]
    if folder.state()["status"] == "done" and not any(name.endswith(_EXTENDING) for name in changes):
        raise InputError(
            f"{folder.record()['name']} is done. To train it further, give more epochs, max_steps or max_time."
        )
    longer: dict[str, Stage] = {}
    idle: dict[str, str] = {}
    for name in (name for name in changes if name.endswith(_EXTENDING)):
        stage = next((stage for stage in reversed(chain) if name not in stage.ignores), None)
        if stage and folder.result(stage.name):
            if reason := _why_not_longer(folder, stage, name, changes[name], getattr(options, name)):
                idle[name] = reason
            else:
                longer[name] = stage
    first = min(map(stages.index, longer.values()), default=len(stages))
    to_train = [stage for place, stage in enumerate(stages) if place >= first or not folder.result(stage.name)]
    amendment.reopened = stages[first].name if longer else None
    for name, stage in longer.items():
        if name.endswith(_LENGTHS):
            amendment.implied |= _limits_lifted(stage, chain, vars(options) | amendment.implied)
    values = vars(options) | amendment.implied
    for name, value in changes.items():
        # A stage that is derived from another has a length of its own.
        readers = [one for one in to_train if name not in one.ignores and not (one.after and name.endswith(_LENGTHS))]
        overriding = [own for stage in readers if values.get(own := f"{stage.name}_{name}")]
        if not declarations[name].identifies or len(overriding) < len(readers):
            amendment.changes[name] = value
        else:
            reason = f"{overriding[0]} takes its place" if overriding else idle.get(name, "its stage has finished")
            amendment.notes.append(f"{name}={value} changes nothing: {reason}.")
    return amendment


def _why_not_longer(folder: RunFolder, stage: Stage, name: str, value: Any, old: Any) -> str | None:
    last = Checkpoints(folder.stage(stage.name) / "checkpoints").last()
    if last and name.endswith("max_steps") and value <= last.step:
        return f"the {stage.name} stage has already trained {last.step:,} steps"
    if last and name.endswith("epochs") and value <= last.state.get("epoch", 0):
        return f"the {stage.name} stage has already trained {last.state['epoch']:.3g} epochs"
    if value == old and not name.endswith(("max_steps", "epochs")):
        return f"the {stage.name} stage finished with that"
    return None


def _limits_lifted(stage: Stage, chain: list[Stage], values: Mapping[str, Any]) -> dict[str, Any]:
    """The limit that ended a stage would end it again. Later stages keep theirs, under their own flags."""
    shared = [name for name in (*_LENGTHS, "max_time") if name in values and name not in stage.ignores]
    lifted: dict[str, Any] = dict.fromkeys(
        [*shared, *(own for name in shared if (own := f"{stage.name}_{name}") in values)]
    )
    for later in chain[chain.index(stage) + 1 :]:
        for name in shared:
            if (own := f"{later.name}_{name}") in values and values[own] is None:
                lifted[own] = values[name]
    return lifted


def plan(
    engine: Engine, options: Any, values: Mapping[str, Any], inputs: Mapping[str, Any], heeds_test: bool
) -> list[dict[str, Any]]:
    """Each stage is keyed by its own options and the keys before it."""
    declarations = declared(engine.options)
    keyed = {
        name: inputs[name]["key"] if name in inputs else value
        for name, value in values.items()
        if declarations[name].identifies
    }
    stages: list[dict[str, Any]] = []
    key = inputs.get(own_engines.INPUT, {}).get("key", engine.name)
    for stage in engine.stages(options):
        ignored = stage.ignores - {"test"} if heeds_test else stage.ignores
        key = digest(
            [
                [earlier["key"] for earlier in stages if earlier["name"] in stage.after] if stage.after else key,
                stage.name,
                {name: value for name, value in keyed.items() if name not in ignored and value is not None},
            ]
        )
        stages.append(
            {
                "name": stage.name,
                "key": key,
                "variants": list(stage.variants),
                "parallel": stage.parallel,
                "answers": stage.answers,
                "launcher": stage.launcher,
                "after": stage.after,
            }
        )
    return stages


def require_fit(engine: Engine, options: Any, *, names_model: bool) -> None:
    """Check the fit against all of the device's memory, since the run may be waiting for another to leave it.

    A default model is small, and is not worth asking the hub about.
    """
    if (lengths := engine.longest_allowed(options)) is None or not (names_model or options.memory):
        return
    try:
        config = (name := saved_model(options.model)) and read_config("--model", name)
        engine.workloads(options, lengths)
    except (InputError, RunFailed):  # The worker explains why a model cannot be loaded.
        return
    if config:
        require_trainable(options.model, config, has_lora=bool(options.lora))
    if machine := _machine(options, free=False):
        memory_plan.require_fit(engine.workloads, options, lengths, machine)


def with_plan(engine: Engine, options: Any, findings: Findings) -> Callable[[], Findings] | None:
    """Return the findings' pending part, followed by the plan, which needs the lengths that are counted there."""
    examples, allowed = findings.pending, engine.longest_allowed(options)
    if allowed is None:
        return examples
    return partial(_plan, engine.name, options, examples, allowed)


def _plan(engine_name: str, options: Any, examples: Callable[[], Findings] | None, allowed: Lengths) -> Findings:
    late = examples() if examples else Findings()
    if (machine := _machine(options, free=True)) is None:
        late.notes.append("For a memory plan, say with --memory how much each of the other machine's devices has.")
        return late
    lengths = Lengths(*late.longest) if late.longest else allowed
    try:
        late.add(memory_plan.describe(get_engine(engine_name).workloads, options, lengths, machine))
    except (InputError, RunFailed) as error:
        late.notes.append(f"There is no memory plan. {str(error).splitlines()[0]}")
    return late


def _machine(options: Any, *, free: bool) -> Machine | None:
    """Describe the machine, or return None if the run goes to one of which nothing is known."""
    is_elsewhere = options.is_elsewhere
    found = [] if is_elsewhere else gpus.candidates(options.device)
    on_gpu = bool(found) or (is_elsewhere and options.has_gpu)
    if options.memory or is_elsewhere:
        available = options.memory
    elif found:
        available = gpus.most_bytes(found, free=free)
    else:
        available = limits.free_bytes(options.procs) if free else limits.memory_bytes() // options.procs
    has_bf16 = gpus.have_bf16(found) if on_gpu else _cpu_has_bf16()
    world_size = options.procs * max(len(options.hosts or ()), 1)
    return Machine("cuda" if on_gpu else "cpu", available, has_bf16, world_size) if available else None


def _cpu_has_bf16() -> bool:
    with suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False


def launch(
    engine: Engine,
    options: Any,
    given: Mapping[str, Any],
    findings: Findings,
    *,
    name: str | None,
    fresh: bool,
    origin: Mapping[str, str],
    takes_turns: bool = False,
) -> tuple[RunFolder, list[str]]:
    """Return the run that these options identify, going or done, and what the user should be told about it.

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
    typed = _typed(engine, given, stored)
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
                settle(folder)
                folder.update_record(**started)
                _vouch_for(folder, stored)
            placement = {key: stored.options[key] for key, option in declarations.items() if not option.identifies}
            return folder, [_pick_up(folder, placement, stored), *renamed, *_revision_notes(record)]
        departure.require_suitable(options, stored.inputs)
        require_fit(engine, options, names_model="model" in given)
        default = catalog.free_name(_stem(stored.options["data"], engine.name), {record["name"] for _, record in runs})
        # Rows that --test has are not trained on, so a stage can be shared across it only where there are none.
        heeds_test = bool(options.test) and not options.keep_overlap and findings.overlaps_test is not False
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
            "choices": findings.choices,
            "headline": engine.headline(options),
            **started,
            "options": stored.options,
            "began_with": identity.arithmetic(stored.options),
            "inputs": stored.inputs,
            "heeds_test": heeds_test,
            "stages": plan(engine, options, stored.options, stored.inputs, heeds_test),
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
        descriptor = folder.claim()
        departure.plan(folder, engine, options)
        _start(folder, descriptor)
        borrowed = (models.unfinished_note(one) for one in stored.inputs.values() if "run" in one)
        return folder, [*filter(None, borrowed), *_name(folder, name)]


def finished_run(engine: Engine, given: Mapping[str, Any], name: str | None) -> RunFolder | None:
    """Return the run that this line has finished, without a look at its data, which today's checks may refuse."""
    root = catalog.runs_root()
    runs = [run for run in reversed(catalog.list_runs(root)) if run[1]["engine"] == engine.name]
    if not (done := [run for run in runs if run[0].state()["status"] == "done"]):
        return None
    try:
        stored = store(engine, engine.options(**given), root)
    except (InputError, OSError):
        return None
    line = digest([engine.name, name, _typed(engine, given, stored)])
    found = identity.find_same(stored, [run for run in done if run[1].get("identity") == line])
    return found[0] if found else None


def _typed(engine: Engine, given: Mapping[str, Any], stored: Stored) -> dict[str, Any]:
    declarations = declared(engine.options)
    return {key: value for key, value in given.items() if declarations[key].identifies and key not in stored.inputs}


def _vouch_for(folder: RunFolder, stored: Stored) -> None:
    """The line has brought the same functions, so they take the place of stored ones that nobody here has signed."""
    for name, content in stored.contents.items():
        path = folder.path / name
        if name.endswith(signatures.FUNCTION_FILES) and path.exists() and not trust.is_signed(path.read_bytes()):
            write_bytes(path, content)
    folder.keep_inputs_private()
    signatures.sign_own(folder, stored.options, stored.contents)


def prepare(engine: Engine, options: Any) -> Stored:
    """Do all of a launch that can fail before anything is written, which `--check` goes through too."""
    _check_placement(engine, options)
    return store(engine, options, catalog.runs_root())


def _check_placement(engine: Engine, options: Any) -> None:
    if not options.on:
        engine.require_packages(options)
    may_share = framework_of(engine.name) == "tensorflow"
    if options.slurm and 0 < gpu_count(options.slurm) < options.procs and not may_share:
        raise InputError(
            f"--procs {options.procs} needs a GPU each. Ask --slurm for gpus={options.procs}, or lower it."
        )
    if not options.is_elsewhere:
        check_placement(options.device, options.procs, may_share=may_share)
    if options.slurm and not options.on and not shutil.which("srun") and "NBTRAIN_SLURM_CLUSTER" not in os.environ:
        raise InputError("--slurm needs Slurm's sbatch and srun on PATH. Run the notebook on a machine that has them.")


def resume(folder: RunFolder, changes: Mapping[str, Any]) -> list[str]:
    """Resume the run, and return what the user should be told."""
    record, notes = folder.record(), []
    comes_home = "on" in changes and not changes["on"]
    given = {name: value for name, value in changes.items() if name != "on" or value}
    given = convert_given(declared(get_engine(record["engine"]).options), given) | ({"on": None} if comes_home else {})
    if given.get("on", "") == record["options"].get("on"):
        del given["on"]
    if "on" in given and copies.is_out_of_reach(folder):
        notes.append(copies.give_up(folder))
    copies.reconnect(folder)
    with catalog.changing(folder.path.parent):
        catalog.remember_root(folder.path.parent)
        return notes + _resume(folder, given)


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
    amendment = amend(folder, engine, restored, changes)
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
    _check_placement(engine, options)
    departure.require_suitable(options, record["inputs"], folder)
    descriptor = folder.claim()
    try:
        settle(folder)
        values = folder.record()["options"] | changes
        stages = plan(engine, options, values, record["inputs"], record.get("heeds_test", False))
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
        departure.plan(folder, engine, options)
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
        copies.reconnect(folder)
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
    try:
        folder.clear_stop()
        (folder.path / "slurm" / "claim.json").unlink(missing_ok=True)  # A job that is still queued loses the run.
        folder.write_state("running")
    except BaseException:
        os.close(descriptor)
        raise
    children.start_supervisor(folder, descriptor, **{"log": OWN_LOG} if folder.record()["options"].get("on") else {})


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
