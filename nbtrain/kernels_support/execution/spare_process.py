"""The spare: import a framework, touch no device, and fork for each caller until nobody has called for a while."""

import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from nbtrain.engines.registry import PRELOADED
from nbtrain.kernels_support.execution import children
from nbtrain.kernels_support.execution.spare import idle_seconds

_CUDA_NOT_INITIALISED = 3
_CLEAN_UP_SECONDS = 1.0


def main() -> None:
    if os.fork():  # As the supervisor does, so that nothing which cleans up its children takes it along.
        os._exit(0)
    framework, address, lock = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    began, given = time.time_ns(), dict(os.environ)
    _import(framework)
    # What libraries set as they were imported, their forks must have too.
    added = {name: value for name, value in os.environ.items() if given.get(name) != value}
    watched = [file for module in list(sys.modules.values()) if (file := _file_of(module))]
    code = _stamps(watched)
    if max(code[0]) > began:
        return
    if _has_touched_a_gpu():
        time.sleep(idle_seconds())  # With the lock, so that callers do not keep trying.
        return
    os.chdir("/")
    gc.freeze()
    address.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(64)
        listener.settimeout(1.0)
        forks: set[int] = set()
        last_used = time.monotonic()
        while address.exists() and time.monotonic() - last_used < idle_seconds():
            forks = {pid for pid in forks if not os.waitpid(pid, os.WNOHANG)[0]}
            last_used = time.monotonic() if forks else last_used
            with suppress(TimeoutError), listener.accept()[0] as caller:
                if _stamps(watched) != code:
                    address.unlink(missing_ok=True)
                    os.close(lock)  # Before the caller hears, so that it can start the next spare.
                    os._exit(0)
                if not (pid := os.fork()):
                    listener.close()
                    os.close(lock)
                    _watch_over_a_fork(caller, added)
                forks.add(pid)
    address.unlink(missing_ok=True)


def _import(framework: str) -> None:
    gc.disable()
    children.refuse_hub_kernels()
    sys.modules["deepspeed"] = None  # type: ignore[assignment]
    # Asking whether there is a GPU would otherwise start the driver, which a fork cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for module in ("nbtrain.kernels_support.execution.worker", *PRELOADED[framework]):
        with suppress(ImportError):  # Not every extra is installed.
            importlib.import_module(module)
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def _file_of(module: Any) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and Path(file).is_file() else None


def _stamps(files: list[str]) -> tuple[list[int], list[str]]:
    """Return when each imported file last changed, and what is installed."""
    try:
        folders = (os.listdir(entry) for entry in sys.path if Path(entry).is_dir())  # noqa: PTH208
        installed = sorted(name for names in folders for name in names if name.endswith(("-info", ".pth", ".py")))
        return [os.stat(file).st_ctime_ns for file in files], installed  # noqa: PTH116 - there are thousands
    except OSError:
        return [time.time_ns()], []


def _has_touched_a_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALISED)


def _watch_over_a_fork(caller: socket.socket, added: dict[str, str]) -> NoReturn:
    """Be the parent that the caller cannot be: report the exit status, and end the child if the caller goes."""
    try:
        os.setsid()
        caller.setblocking(True)
        descriptors = socket.recv_fds(caller, 1, 16)[1]
        connection = Connection(caller.detach())
        module, arguments, variables, folder = connection.recv()
        if not (pid := os.fork()):
            _become(connection, module, arguments, variables | added, folder, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        for number in (signal.SIGTERM, signal.SIGUSR2):  # A shutdown signals us too, and the child may be saving.
            signal.signal(number, signal.SIG_IGN)
        _set_command_line(["nbtrain", "parent of", str(pid)])

        def end_with_caller() -> None:
            hang_up = select.poll()
            hang_up.register(connection.fileno(), select.POLLRDHUP)
            hang_up.poll()
            time.sleep(_CLEAN_UP_SECONDS)
            os.killpg(pid, signal.SIGKILL)

        threading.Thread(target=end_with_caller, daemon=True).start()
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(
    connection: Connection, module: str, arguments: list[str], variables: dict[str, str], folder: str, fds: list[int]
) -> NoReturn:
    """Take on all that `children.start_child` gives a new interpreter, and run the module."""
    code = 1
    try:
        os.setsid()
        os.chdir(folder)
        stdin, output, *passed = fds
        for descriptor, number in ((stdin, 0), (output, 1), (output, 2)):
            os.dup2(descriptor, number)
        os.close(stdin)
        os.close(output)
        os.environ.clear()
        os.environ.update(variables | children.naming(passed))
        sys.argv = [module, *arguments]
        _set_command_line([sys.executable, "-m", *sys.argv])
        importlib.invalidate_caches()
        sys.modules["numpy"].random.seed()
        connection.send(os.getpid())
        with connection:
            connection.recv()
        importlib.import_module(module).main()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _set_command_line(words: list[str]) -> None:
    """Set it so that `ps` and `pkill -f` know a fork by its run, as they know any other worker."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    if 0 < start < end:
        ctypes.memmove(
            start, b"\0".join(map(os.fsencode, words))[: end - start - 1].ljust(end - start, b"\0"), end - start
        )


if __name__ == "__main__":
    main()
    os._exit(0)
