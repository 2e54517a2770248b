"""What a launch asks of the machine that --on names, and what it leaves for the mirror."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.options import declared
from nbtrain.engines.base import Engine
from nbtrain.kernels_support.execution import gpus
from nbtrain.kernels_support.execution.remote import copies, uploads
from nbtrain.kernels_support.execution.remote.connection import Connection, Machine
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.training.options import RUN_PREFIX, Model


@cache
def _machine(host: str) -> Machine | InputError:
    try:
        return Connection(host).describe()
    except InputError as error:
        return error


def forget_machines() -> None:
    """A machine is asked once for each line, however many runs that starts."""
    _machine.cache_clear()


def expects_gpu(options: Any) -> bool:
    """A line must find its finished run even if the machine has gone, so no failure is raised here."""
    if not options.on or options.hosts or options.slurm or options.device == "cpu":
        return gpus.are_expected(options)
    return isinstance(machine := _machine(options.on), Machine) and machine.gpus > 0


def require_suitable(options: Any, inputs: Mapping[str, Any], resumed: RunFolder | None = None) -> None:
    """Refuse, before anything is sent, a machine that cannot be reached or could not run this."""
    if not options.on:
        if resumed and getattr(options, "deepspeed", None) and copies.RemoteCopy.of(resumed).hosts:
            raise InputError(
                "DeepSpeed's checkpoints are pickles, and those from another machine could execute code here. "
                "Resume this run with --on."
            )
        return
    machine = Connection(options.on).describe() if resumed else _machine(options.on)
    if isinstance(machine, InputError):
        raise machine
    uploads.require_same_python(inputs, options.on, machine.python_minor)
    if options.device.startswith("cuda") and not (machine.gpus or options.slurm or options.hosts):
        raise InputError(f"--device {options.device} needs an NVIDIA GPU, and {options.on} shows none.")


def plan(folder: RunFolder, engine: Engine, options: Any) -> None:
    if not options.on:
        return
    values = [getattr(options, name) for name, one in declared(engine.options).items() if isinstance(one.type, Model)]
    names = (name for value in values for name in (value if isinstance(value, list) else [value]))
    on_hub = [str(name) for name in names if isinstance(name, str) and not name.startswith(("/", RUN_PREFIX))]
    linked = [path for sizes in engine.linked_files(options).values() for path in sizes]
    copies.plan(folder, options.on, [engine.extra, *engine.packages(options).values()], on_hub, linked)
