"""One rank of one stage."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import write_json
from nbtrain.kernels_support.execution import children, failures, gpus, worker_group
from nbtrain.kernels_support.execution.core_share import CoreShare
from nbtrain.kernels_support.store import catalog, functions, identity, opened_files, own_engines
from nbtrain.kernels_support.store.command_lines import line_going_on
from nbtrain.kernels_support.store.event_log import FROM_SCRATCH, EventWriter
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.models import revisions
from nbtrain.training.results import OtherRows

_PR_SET_PDEATHSIG = 1


def _work(
    folder: RunFolder,
    stage_name: str,
    device: str,
    scratch: Path,
    rank: int,
    world_size: int,
    leave: Callable[[int], None],
) -> int:
    from nbtrain.engines.registry import get_engine
    from nbtrain.kernels_support.store.stored_options import restore
    from nbtrain.training.context import Context, Stopped
    from nbtrain.training.reporter import plain

    record = folder.record()
    log = EventWriter(folder.events) if rank == 0 else None
    context = Context(
        folder.stage(stage_name),
        sink=log,
        stop_requested=folder.stop_requested,
        cache=folder.cache,
        device=device,
        insists_on_device=record["options"]["device"] != "auto",
        rank=rank,
        world_size=world_size,
        rendezvous="env://" if "TORCHELASTIC_RUN_ID" in os.environ else f"file://{scratch / 'rendezvous'}",
        is_supervised=True,
        on_tick=CoreShare().adjust if device == "cpu" and world_size == 1 else lambda: None,
    )

    def leave_if_nothing_to_save() -> None:
        while context.has_work_to_save or not folder.stop_requested():
            time.sleep(0.1)
        leave(failures.STOPPED_CODE)

    threading.Thread(target=leave_if_nothing_to_save, daemon=True).start()
    if log:
        last = context.checkpoints.last()
        log.rewind(stage_name, last.step if last else FROM_SCRATCH)
        identity.check_data_unchanged(folder)
    if file := own_engines.stored_file(folder):
        own_engines.load_engine(file)
    engine = get_engine(record["engine"])
    for module in () if "transformers" in sys.modules else _unneeded(record, engine.requires):
        sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    watcher = opened_files.Watcher(folder, stage_name, rank)
    if any("function" in given for given in record["inputs"].values()):
        watcher.start()
    options = restore(engine, folder)
    if log:
        identity.check_linked_unchanged(engine, options, folder)
        for warning in identity.drift_warnings(options, folder):
            context.report.warning(warning)
        threading.Thread(target=identity.remember_hashes, args=(engine, options, folder), daemon=True).start()
    revisions.pin(record["revisions"], partial(_record_revision, folder))
    stage = next(stage for stage in engine.stages(options) if stage.name == stage_name)
    try:
        with watcher.noting_named(_texts_of_functions(options, stage.ignores)):
            metrics = engine.run(stage, options, context)
    except Stopped:
        return failures.STOPPED_CODE
    except OtherRows as error:
        raise InputError(
            f"{error} Its checkpoint is kept. To go on from those weights, run: {line_going_on(folder)}"
        ) from None
    if rank == 0:
        key = next(planned["key"] for planned in record["stages"] if planned["name"] == stage_name)
        write_json(context.folder / "done.json", {"key": key, "metrics": plain(metrics)})
    return 0


def _texts_of_functions(options: Any, ignored: frozenset[str]) -> list[str]:
    values = (value for name, value in vars(options).items() if name not in ignored)
    given = (one for value in values for one in (value if isinstance(value, list) else [value]))
    return [text for function in filter(callable, given) for text in functions.texts_in(function)]


def _record_revision(folder: RunFolder, model: str, commit: str) -> str:
    """The first rank to ask decides for all."""
    with catalog.changing(folder.path.parent):
        known: dict[str, str] = {model: commit} | folder.record()["revisions"]
        folder.update_record(revisions=known)
    return known[model]


def _unneeded(record: dict[str, Any], required: tuple[str, ...]) -> list[str]:
    """transformers and accelerate spend seconds importing these if they are installed. A user's code may need them."""
    options, inputs = record["options"], record["inputs"].values()
    is_plain = not (
        options.get("trust_remote_code") or options.get("report_to") or any("function" in given for given in inputs)
    )
    may_adapt = any(value for name, value in options.items() if name.endswith("lora")) or any(
        "run" in given for given in inputs
    )
    unneeded = {
        "deepspeed": not options.get("deepspeed"),
        "datasets": is_plain,
        "peft": is_plain and not may_adapt,
        "torchvision": is_plain and "torchvision" not in required and not options.get("image"),
    }
    return [module for module, is_unneeded in unneeded.items() if is_unneeded]


def _die_with_supervisor(folder: RunFolder) -> None:
    """End a rank whose parent is mpiexec, which would outlive the supervisor."""
    while folder.is_alive():
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    path, stage, device, scratch = sys.argv[1:]
    number, count = os.environ["NBTRAIN_RANK"].split("/")
    under_mpi, under_torchrun = number == "mpi", number == "torchrun"
    rank = worker_group.own_rank() if under_mpi else int(os.environ.get("RANK", 0) if under_torchrun else number)
    world_size = int(count)
    if RunFolder(Path(path)).record()["options"].get("hosts"):  # Each machine has its own GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.candidates(device))
        device = "cuda" if os.environ["CUDA_VISIBLE_DEVICES"] else "cpu"

    def leave(code: int) -> None:
        if under_mpi or under_torchrun:
            worker_group.sign_in(Path(scratch), rank, code)
            # The launcher would take an exit for a crash, and kill a rank that is still writing.
            threading.Event().wait()
        # Libraries' exit handlers can hang on a rank that has gone, and everything of value is on disk.
        os._exit(code)

    if under_mpi or under_torchrun:
        worker_group.sign_in(Path(scratch), rank)
    if under_mpi:
        threading.Thread(target=_die_with_supervisor, args=(RunFolder(Path(path)),), daemon=True).start()
        if visible := list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))):
            local_rank = rank % RunFolder(Path(path)).record()["options"]["procs"]
            os.environ["CUDA_VISIBLE_DEVICES"] = visible[local_rank % len(visible)]
    else:
        children.die_with_parent()
    if sys.platform == "linux":  # The lifeline is a thread, which native code that holds the GIL can keep waiting.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    faulthandler.register(children.SHOW_STACK)
    # Between machines, a launcher ends the other ranks with SIGTERM when one has failed, and that is no stop.
    if not RunFolder(Path(path)).record()["options"].get("hosts"):
        children.stop_on_signals(RunFolder(Path(path)))
    children.collect_rarely()
    children.refuse_hub_kernels()
    os.nice(5)  # The notebook stays responsive on a busy machine.
    try:
        code = _work(RunFolder(Path(path)), stage, device, Path(scratch), rank, world_size, leave)
    except BaseException as error:
        code = 1
        with suppress(OSError):
            write_json(Path(scratch) / f"failure-{rank}.json", failures.record_of(error, Path(path)))
            print(error, file=sys.stderr) if isinstance(error, InputError) else traceback.print_exc()
    leave(code)


if __name__ == "__main__":
    main()
