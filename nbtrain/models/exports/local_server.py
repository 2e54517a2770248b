"""A runtime's own server, started for one model. No request ever goes to a server that someone else started."""

import http.client
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from nbtrain.core.errors import InputError

LOOPBACK = "127.0.0.1"
# The program takes the shell's place, and is ended once its input closes, however its parent died.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill $$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_THEIR_SETTINGS = ("LLAMA_", "OLLAMA_")
_START_SECONDS = 600


class LocalServer:
    def __init__(self, name: str) -> None:
        self.name, self.home = name, Path(tempfile.mkdtemp(prefix="nbtrain-runtime-"))
        self.headers = {"Content-Type": "application/json"}
        self.variables = {key: value for key, value in os.environ.items() if not key.startswith(_THEIR_SETTINGS)}
        self.variables["HOME"] = str(self.home)
        self._children: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _end, self._children, self.home)

    def start(self, command: Sequence[str], health: str) -> None:
        """The command binds any free port. It is ready once it answers a request for the path `health`."""
        with (self.home / "log").open("wb") as log:
            child = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.variables,
                cwd=self.home,
            )
        self._children.append(child)
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready(child, health):
            if child.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.05)

    def _is_ready(self, child: "subprocess.Popen[bytes]", health: str) -> bool:
        """The port is read from the process itself, since what a server logs changes between its releases."""
        with suppress(psutil.Error, OSError, http.client.HTTPException):
            program = psutil.Process(child.pid)
            for process in (program, *program.children(recursive=True)):  # It may be a script around the server.
                sockets = getattr(process, "net_connections", None) or process.connections  # Colab has psutil 5.
                for socket in sockets("tcp4"):
                    if socket.status == psutil.CONN_LISTEN and socket.laddr.ip == LOOPBACK:
                        self.port = socket.laddr.port
                        return self._exchange(health, None, timeout=5)[0] == http.HTTPStatus.OK
        return False

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        if not self._children or self._children[0].poll() is not None:  # Its port may be another's by now.
            raise self._failure("has ended")
        try:
            status, text = self._exchange(path, body)
        except (OSError, http.client.HTTPException):
            raise self._failure("stopped answering") from None
        if status != http.HTTPStatus.OK:
            raise InputError(f"{self.name} refused the request: {text[:500]}")
        return json.loads(text)

    def _exchange(self, path: str, body: Mapping[str, Any] | None, timeout: float | None = None) -> tuple[int, str]:
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=timeout)) as connection:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, payload, self.headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def _log(self) -> str:
        return (self.home / "log").read_text("utf-8", "replace") if self.home.exists() else ""

    def _failure(self, what: str) -> InputError:
        lines = self._log().strip().splitlines()
        errors = [line for line in lines if re.search("error|failed", line, re.IGNORECASE)]
        self.close()
        return InputError("\n".join([f"{self.name} {what}.", *(errors[:3] or lines[-3:])]))


def _end(children: "list[subprocess.Popen[bytes]]", home: Path) -> None:
    for child in children:
        assert child.stdin
        child.stdin.close()
        try:
            child.wait(10)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
    shutil.rmtree(home, ignore_errors=True)
