"""Start children that cannot outlive their parent."""

import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

_IMPORT_SECONDS = 10.0
_DESCRIPTORS = "NBTRAIN_DESCRIPTORS"


class Child(Protocol):
    """The part of `subprocess.Popen` that a forked child has too."""

    @property
    def pid(self) -> int: ...

    @property
    def stdin(self) -> IO[bytes] | None: ...

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


def start_child(
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    pass_fds: Sequence[int] = (),
    launcher: Sequence[str] = (),
) -> "subprocess.Popen[bytes]":
    return start([*launcher, sys.executable, "-P", "-u", "-m", module, *arguments], environment, log, pass_fds)


def start(
    command: Sequence[str], environment: Mapping[str, str], log: Path, pass_fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """In a process group of its own, so that interrupting a cell does not reach it.

    Its standard input is a pipe that closes when this process ends.
    """
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | dict(environment) | naming(pass_fds),
            pass_fds=pass_fds,
            start_new_session=True,
        )


def naming(descriptors: Sequence[int]) -> dict[str, str]:
    return {_DESCRIPTORS: ",".join(map(str, descriptors))} if descriptors else {}


def passed_descriptors() -> list[int]:
    """In a child, its `pass_fds`. A fork has them under other numbers than its caller did."""
    return [int(number) for number in os.environ.pop(_DESCRIPTORS).split(",")]


def die_with_parent(clean_up: Callable[[], None] = lambda: None) -> None:
    """Call first thing in a child from `start_child`."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        clean_up()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def collect_rarely() -> None:
    """Importing a framework makes millions of objects, and the usual garbage collection takes a third of that time."""
    gc.set_threshold(200_000, 10, 10)
    gc.disable()
    imported = threading.Timer(_IMPORT_SECONDS, gc.enable)
    imported.daemon = True
    imported.start()


def refuse_hub_kernels() -> None:
    """Left alone, transformers and bitsandbytes fetch compiled code from the hub and run it, unasked."""
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]


def end_child(child: Child) -> None:
    """Kill it and whatever it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    if child.stdin:
        with suppress(BrokenPipeError):
            child.stdin.close()
