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
from pathlib import Path
from typing import Any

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

    def start(self, command: Sequence[str], announcement: str) -> None:
        """The command binds any free port. It counts as ours once the server's own log has named it."""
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
        while not (found := re.search(rf"{announcement}{re.escape(LOOPBACK)}:(\d+)\D", self._log())):
            if child.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.02)
        self.port = int(found[1])

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        if not self._children or self._children[0].poll() is not None:  # Its port may be another's by now.
            raise self._failure("has ended")
        connection = http.client.HTTPConnection(LOOPBACK, self.port)
        try:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, payload, self.headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException):
            raise self._failure("stopped answering") from None
        finally:
            connection.close()
        if response.status != 200:
            raise InputError(f"{self.name} refused the request: {text[:500]}")
        return json.loads(text)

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
