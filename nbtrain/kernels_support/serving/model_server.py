"""The model server: a subprocess that keeps one model warm and answers calls to its predictor.

Each call is one connection. Closing the connection cancels the call.
"""

import gc
import inspect
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.keywords import check_keywords
from nbtrain.engines.opening import open_predictor
from nbtrain.kernels_support.execution import children, gpus
from nbtrain.kernels_support.serving.run_models import StoredRun
from nbtrain.kernels_support.store.folder import RunFolder

IDLE_SECONDS = 600.0


class _Cancelled(BaseException):
    pass


class ModelServer:
    def __init__(self, engine: str, device: str) -> None:
        self._engine, self._device = engine, device
        self._loaded: tuple[Any, Any] = (None, None)
        self.busy = threading.Lock()
        self.last_used = time.monotonic()

    def answer(self, connection: Connection) -> None:
        with connection, suppress(OSError, EOFError, _Cancelled):
            request = connection.recv()
            with self.busy:
                try:
                    connection.send(("result", self._call(request, connection)))
                except InputError as error:
                    connection.send(("input error", str(error)))
                except (BrokenPipeError, ConnectionResetError):
                    raise
                except Exception as error:
                    traceback.print_exc()
                    connection.send(("error", f"{type(error).__name__}: {error}"))
                finally:
                    self.last_used = time.monotonic()

    def _call(self, request: dict[str, Any], connection: Connection) -> Any:
        def check_cancelled() -> None:
            if connection.poll():
                raise _Cancelled

        check_cancelled()
        if request["method"] in ("unload", "function"):
            return self._without_model(*request["arguments"])
        if self._loaded[0] != request["version"]:
            self._without_model()  # Frees the old weights before the new ones arrive.
            run = StoredRun(RunFolder(request["run"])) if request.get("run") else None
            if run and "prompted_as" in request["settings"]:
                run.pin_revisions()
            predictor = open_predictor(self._engine, request["model"], self._device, request["settings"])
            predictor.run = run
            self._loaded = (request["version"], predictor)
        predictor = self._loaded[1]
        predictor.check_cancelled = check_cancelled
        if not hasattr(predictor, request["method"]):
            raise InputError(f"A {self._engine} model has no {request['method']}.")
        method = getattr(predictor, request["method"])
        check_keywords(
            method, request["keywords"], f"This model's {request['method']}", filled=len(request["arguments"])
        )
        result = method(*request["arguments"], **request["keywords"])
        if not inspect.isgenerator(result):
            return result
        with closing(result):
            for part in result:
                connection.send(("part", part))
        return None

    def _without_model(self, function: str = "", *arguments: Any) -> Any:
        """Let the model go, and then call any "module:name", which may load one of its own."""
        if close := getattr(self._loaded[1], "close", None):
            close()
        if self._loaded[1] is not None:
            self._loaded = (None, None)
            gc.collect()  # A predictor and its task refer to each other.
        module, _, name = function.partition(":")
        return getattr(import_module(module), name)(*arguments) if function else None


def free_gpus(device: str) -> list[str]:
    """Training has first call on them."""
    try:
        allowed = gpus.candidates(device)
    except InputError:  # It was trained on another machine.
        allowed = gpus.visible_gpus()
    return [gpu for gpu in gpus.with_room(allowed) if not gpus.is_wanted(gpu)] if allowed else []


def main() -> None:
    engine, wanted = sys.argv[1:]
    listener = socket.socket(fileno=children.passed_descriptors()[0])
    scratch = Path(listener.getsockname()).parent
    children.die_with_parent(lambda: shutil.rmtree(scratch, ignore_errors=True))
    children.collect_rarely()
    lease = gpus.Lease.take(free_gpus(wanted), 1, shared=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = lease.gpus[0] if lease else ""
    server = ModelServer(engine, "cuda" if lease else "mps" if wanted == "mps" else "cpu")
    idle_seconds = float(os.environ.get("NBTRAIN_HOST_SECONDS", IDLE_SECONDS))
    listener.settimeout(0.5)
    while True:
        try:
            client, _ = listener.accept()
        except TimeoutError:
            unwanted = time.monotonic() - server.last_used > idle_seconds or (lease and gpus.is_wanted(lease.gpus[0]))
            if unwanted and server.busy.acquire(blocking=False):
                os._exit(0)
            continue
        client.setblocking(True)
        server.last_used = time.monotonic()
        threading.Thread(target=server.answer, args=(Connection(client.detach()),), daemon=True).start()


if __name__ == "__main__":
    main()
