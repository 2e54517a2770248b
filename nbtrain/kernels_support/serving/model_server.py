"""The model server: a subprocess that keeps a model warm, with its base under LoRA, and answers calls to it.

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
from contextlib import closing, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, check_keywords, is_out_of_memory
from nbtrain.core.helper_process import imported
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.execution import children, gpus
from nbtrain.kernels_support.serving.run_models import StoredRun
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.own_engines import load_engine
from nbtrain.models.arithmetic import float32_products

IDLE_SECONDS = 600.0


class _Cancelled(BaseException):
    pass


class ModelServer:
    def __init__(self, engine: str, device: str) -> None:
        self._engine, self._device = engine, device
        self._loaded: dict[bool, tuple[Any, Any]] = {}
        """The version and the predictor, by whether it is the run's base."""
        self._shared: Any = None
        self._has_own_engine = False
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
                    connection.send((self._kind_of(error, request), f"{type(error).__name__}: {error}"))
                finally:
                    self.last_used = time.monotonic()

    def _kind_of(self, error: Exception, request: dict[str, Any]) -> str:
        if self._device != "cuda" or not is_out_of_memory(error):
            return "error"
        is_loaded = any(version == request["version"] for version, _ in self._loaded.values())
        return "call too large" if is_loaded else "model too large"

    def _call(self, request: dict[str, Any], connection: Connection) -> Any:
        with float32_products(request["in_float32"]):
            return self._call_method(request, connection)

    def _call_method(self, request: dict[str, Any], connection: Connection) -> Any:
        def check_cancelled() -> None:
            if connection.poll():
                raise _Cancelled

        check_cancelled()
        if request["method"] in ("unload", "function"):
            return self._without_model(*request["arguments"])
        if request["engine_file"] and not self._has_own_engine:
            load_engine(request["engine_file"])
            self._has_own_engine = True
        if request["method"] == "export_on_cpu":
            self._without_model()
            alone = get_engine(self._engine).predictor(request["model"], "cpu", request["settings"])
            return alone.export(*request["arguments"], **request["keywords"])
        predictor = self._predictor(request)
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

    def _predictor(self, request: dict[str, Any]) -> Any:
        is_base = "prompted_as" in request["settings"]
        if is_base in self._loaded and self._loaded[is_base][0] == request["version"]:
            return self._loaded[is_base][1]
        if is_base and not self._shared:
            from nbtrain.models.loading import SharedBase

            self._without_model()  # Its adapter may be merged into the weights.
            self._shared = SharedBase()
        self._unload(is_base)  # Frees the old weights before the new ones arrive.
        run = StoredRun(RunFolder(request["run"])) if request.get("run") else None
        if run and is_base:
            run.pin_revisions()
        with self._shared.in_use() if self._shared else nullcontext():
            predictor = get_engine(self._engine).predictor(request["model"], self._device, request["settings"])
        predictor.run = run
        self._loaded[is_base] = (request["version"], predictor)
        return predictor

    def _unload(self, *which: bool) -> None:
        for is_base in self._loaded.keys() & which:
            getattr(self._loaded.pop(is_base)[1], "close", lambda: None)()
            gc.collect()  # A predictor and its task refer to each other.
        if self._device == "cuda" and "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()

    def _without_model(self, function: str = "", *arguments: Any) -> Any:
        """Let the models go, and then call any "module:name", which may load one of its own."""
        self._shared = None
        self._unload(False, True)
        return imported(function)(*arguments) if function else None


def main() -> None:
    """A server on a GPU has inherited its share of that GPU's lock."""
    engine, device = sys.argv[1:]
    listener = socket.socket(fileno=children.passed_descriptors()[0])
    scratch = Path(listener.getsockname()).parent
    children.die_with_parent(lambda: shutil.rmtree(scratch, ignore_errors=True))
    children.collect_rarely()
    children.refuse_hub_kernels()
    server, gpu = ModelServer(engine, device), os.environ["CUDA_VISIBLE_DEVICES"]
    idle_seconds = float(os.environ.get("NBTRAIN_HOST_SECONDS", IDLE_SECONDS))
    listener.settimeout(0.5)
    while True:
        try:
            client, _ = listener.accept()
        except TimeoutError:
            unwanted = time.monotonic() - server.last_used > idle_seconds or (gpu and gpus.is_wanted(gpu))
            if unwanted and server.busy.acquire(blocking=False):
                os._exit(0)
            continue
        client.setblocking(True)
        server.last_used = time.monotonic()
        threading.Thread(target=server.answer, args=(Connection(client.detach()),), daemon=True).start()


if __name__ == "__main__":
    main()
