"""Reach a machine through the user's own ssh, and start nbtrain's agent there."""

import hashlib
import io
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from nbtrain.core.errors import InputError
from nbtrain.core.text import without_escapes
from nbtrain.kernels_support.execution.children import ssh_command
from nbtrain.kernels_support.execution.remote.wire import Message, Wire

_MARK = "nbtrain-is-here"
_SILENT_SECONDS, _CHUNK_BYTES = 20.0, 1 << 20
# The remote shell gets only this, and it holds nothing that a user typed. The braces make sh read it all first.
_FIND_PYTHON = """{{
best=
for python in "$HOME/.nbtrain/python" python3 python /opt/conda/bin/python "$HOME"/*conda*/bin/python \\
    "$HOME"/miniforge*/bin/python python3.{minor} "$HOME"/.local/bin/python3.?? /usr/bin/python3.??; do
  minor=$("$python" -Sc 'import sys; print(sys.version_info[1])' 2>/dev/null </dev/null) || continue
  if [ "$minor" = {minor} ]; then best=$python; found=$minor; break; fi
  if [ -z "$best" ] && [ "$minor" -ge 11 ]; then best=$python; found=$minor; fi
done
echo; echo {mark} ${{found:-0}} {more}
{then}
exit
}}
"""
_COUNT_GPUS = "$(nvidia-smi -L 2>/dev/null </dev/null | grep -c '^GPU')"
_START_AGENT = """exec "$best" -P -c '
import io, os, shutil, sys, tempfile, zipfile
home = os.path.expanduser("~/.nbtrain")
code = home + "/code/{code}"
print(int(os.path.isdir(code)), flush=True)
if size := int(sys.stdin.buffer.readline()):
    archive = zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(size)))
    os.makedirs(home, 0o700, exist_ok=True)
    os.makedirs(home + "/code", exist_ok=True)
    scratch = tempfile.mkdtemp(dir=home + "/code")
    try:
        archive.extractall(scratch)
        os.rename(scratch, code)
    except OSError:
        shutil.rmtree(scratch)
        if not os.path.isdir(code):
            raise
sys.path.insert(0, code)
from nbtrain.kernels_support.execution.remote.agent import Agent
Agent().serve()
'"""


class Unreachable(InputError):
    pass


class Refused(InputError):
    """The machine answered, and could not do it."""


@dataclass(frozen=True)
class Machine:
    python_minor: int
    gpus: int


class Upload(NamedTuple):
    path: Path
    sha256: str
    size: int
    is_copied: bool = False
    """Set for a file that will be written to there, and so must not be a link into the store."""


class Connection:
    def __init__(self, host: str, tick: Callable[[], None] = lambda: None) -> None:
        """`tick` is called during every wait, and may end it by raising."""
        self.host, self._errors = host, tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        try:
            self._ssh = subprocess.Popen(
                [*ssh_command(), host, "sh"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
            )
        except OSError as error:
            raise Unreachable(f"--on needs OpenSSH's client, and {error.filename} cannot be run.") from None
        assert self._ssh.stdin and self._ssh.stdout
        os.set_blocking(self._ssh.stdin.fileno(), False)
        self.wire = Wire(self._ssh.stdout.fileno(), self._ssh.stdin.fileno(), _SILENT_SECONDS, tick)
        self.python_minor, self.round_trip = 0, 0.0

    def __enter__(self) -> "Connection":
        try:
            with self._explaining():
                self._greet(then=_START_AGENT.format(code=_code_key()))
                archive = b"" if int(self.wire.line()) else _code_archive()
                self.wire.write(b"%d\n%s" % (len(archive), archive))
            self.answer()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._ssh.terminate()
        with suppress(OSError), self._ssh, self._errors:
            pass

    def describe(self) -> Machine:
        """This sends nothing and leaves nothing there."""
        try:
            with self._explaining():
                return Machine(*self._greet(more=_COUNT_GPUS)[:2])
        finally:
            self.close()

    def ask(self, action: str, content: bytes = b"", /, **arguments: Any) -> Any:
        began = time.monotonic()
        self.tell(action, content, **arguments)
        result = self.answer()[0]["result"]
        self.round_trip = time.monotonic() - began
        return result

    def tell(self, action: str, content: bytes = b"", /, **arguments: Any) -> None:
        try:
            with self._explaining():
                self.wire.send({"action": action, **arguments}, content)
        except Unreachable:
            if self._ssh.poll() is not None:
                self.answer()  # The agent may have said why it left.
            raise

    def answer(self) -> tuple[Message, bytes]:
        """Return the next message that has a `result` or a `part`."""
        while True:
            with self._explaining():
                message, content = self.wire.receive()
            if "error" in message:
                raise Refused(f"On {self.host}: {without_escapes(str(message['error']))}")
            if message:
                return message, content

    def ask_and_listen(self, action: str, listen: Callable[[str], None], /, **arguments: Any) -> Any:
        self.tell(action, **arguments)
        while "part" in (message := self.answer()[0]):
            listen(without_escapes(str(message["part"])))
        return message["result"]

    def upload(
        self, run: str, area: str, files: Sequence[Upload], tell: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        """Put files there under their own paths. Only content that the machine lacks travels."""
        offered = [[str(file.path), *file[1:]] for file in files]
        offsets = self.ask("offer", run=run, area=area, files=offered)
        lacking = {file.sha256: file for file in files if file.sha256 in offsets}
        total, done = sum(file.size for file in lacking.values()), sum(offsets.values())
        for key, file in lacking.items():
            with file.path.open("rb") as reader:
                for start in range(min(offsets[key], file.size), file.size + 1, _CHUNK_BYTES):
                    tell(done, total)
                    chunk = os.pread(reader.fileno(), min(_CHUNK_BYTES, file.size - start), start)
                    self.tell("put", chunk, sha256=key, offset=start, is_last=start + _CHUNK_BYTES > file.size)
                    done += len(chunk)

    def _greet(self, more: str = "", then: str = "") -> list[int]:
        self.wire.write(_FIND_PYTHON.format(minor=sys.version_info[1], mark=_MARK, more=more, then=then).encode())
        while not (line := self.wire.line()).startswith(_MARK.encode()):  # A shell's start-up files may print.
            pass
        numbers = list(map(int, line.split()[1:]))
        if not numbers[0]:
            raise Refused(f"{self.host} has no Python 3.11 or newer. {python_advice()}")
        self.python_minor = numbers[0]
        return numbers

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (EOFError, ConnectionError, TimeoutError, ValueError) as error:
            with suppress(subprocess.TimeoutExpired):
                self._ssh.wait(1)
            said = os.pread(self._errors.fileno(), 1 << 16, 0).decode(errors="replace")
            raise Unreachable(_explained(self.host, without_escapes(said), str(error))) from None


def _explained(host: str, said: str, otherwise: str) -> str:
    last = (said.strip().splitlines() or [otherwise or "The connection closed."])[-1].strip().rstrip(".")
    if "IDENTIFICATION HAS CHANGED" in said:
        advice = f"Its host key has changed. If you know why, `ssh {host}` in a terminal says how to drop the old one."
    elif "Host key verification failed" in said:
        advice = f"Run `ssh {host}` once in a terminal, to check and accept its key."
    elif "Could not resolve" in said:
        advice = "Check the name, and its entry in ~/.ssh/config."
    elif "Permission denied" in last:
        advice = f"`ssh {host}` must work without a question, so add your key to ssh-agent."
    else:
        advice = ""
    return f"{host} cannot be reached: {last}. {advice}".strip()


def python_advice() -> str:
    version = f"3.{sys.version_info[1]}"
    return f"Install Python {version} there, as `uv python install {version}` does, or link ~/.nbtrain/python to one."


@cache
def _code() -> dict[str, bytes]:
    """Return this very nbtrain, by the files' names."""
    package = Path(__file__).parents[3]
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in sorted(package.rglob("*.py"))}
    version = metadata.version("nbtrain")
    about = f"Metadata-Version: 2.1\nName: nbtrain\nVersion: {version}\n"
    return files | {f"nbtrain-{version}.dist-info/METADATA": about.encode()}


def _code_key() -> str:
    return hashlib.sha256(b"\0".join(name.encode() + content for name, content in _code().items())).hexdigest()[:20]


def _code_archive() -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in _code().items():
            archive.writestr(name, content)
    return buffer.getvalue()
