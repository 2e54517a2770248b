"""File operations that leave either the old state or the new one, never half of each."""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
_SAMPLED_BLOCKS, _BLOCK_BYTES = 1024, 1 << 16
_WRITER = re.compile(rf"\..*\.([0-9a-f]{{6}})-(\d{{1,9}})-[0-9a-f]{{8}}{re.escape(PARTIAL)}", re.DOTALL)


def scratch_beside(path: Path) -> Path:
    """Return a name for unfinished work.

    It says who writes it, so that `clear_abandoned` can tell when that has died.
    """
    return path.with_name(f".{path.name[:50]}.{_machine()}-{os.getpid()}-{secrets.token_hex(4)}{PARTIAL}")


def clear_abandoned(folder: Path) -> None:
    """Remove the unfinished work in `folder` whose writer on this machine has gone."""
    for path in folder.glob(f".*{PARTIAL}"):
        if (writer := _WRITER.fullmatch(path.name)) and writer[1] == _machine() and not is_running(int(writer[2])):
            discard(path)


def discard(path: Path) -> None:
    """Remove a file, a link or a folder, as far as that is possible."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _machine() -> str:
    return digest(socket.gethostname())[:6]


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` atomically. A durable write also survives a power cut."""
    scratch = scratch_beside(path)
    try:
        with scratch.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, durable: bool = True, indent: int | None = 1) -> None:
    write_bytes(path, json.dumps(value, indent=indent).encode(), durable=durable)


def read_json(path: Path, default: Any = None) -> Any:
    """Return the file's value, or `default` if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return default


def publish_folder(scratch: Path, target: Path) -> None:
    """Flush a finished folder to disk, then give it its real name."""
    give_usual_mode(scratch)
    for path in scratch.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    remove_folder(target)
    scratch.rename(target)


def give_usual_mode(folder: Path) -> None:
    """safetensors writes files that only their owner can read. Give them the mode that any other new file gets."""
    probe = scratch_beside(folder / "mode")
    probe.touch()  # Reading the umask would mean setting it, under every other thread.
    usual = stat.S_IMODE(probe.stat().st_mode)
    probe.unlink()
    for path in folder.rglob("*"):
        if path.lstat().st_mode == stat.S_IFREG | 0o600:
            with suppress(OSError):
                path.chmod(usual)


def remove_folder(path: Path) -> None:
    """Rename first, so that a crash part-way never leaves half a folder under its real name."""
    doomed = scratch_beside(path)
    try:
        path.rename(doomed)
    except FileNotFoundError:
        return
    discard(doomed)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `target` if the block succeeds."""
    scratch = scratch_beside(target)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        publish_folder(scratch, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def link_file(source: str | Path, target: str | Path) -> None:
    """Make `target` a copy of `source` that shares its disk space where the file system allows."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def link_folder(source: Path, target: Path) -> None:
    with new_folder(target) as scratch:
        shutil.copytree(source, scratch, copy_function=link_file, dirs_exist_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the system releases if the process dies."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_sample(path: Path) -> str:
    """Return a hash of a small file, or of a large one's size and some blocks from all over it."""
    size, hasher = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLED_BLOCKS, _BLOCK_BYTES)):
            hasher.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return f"{size}-{hasher.hexdigest()[:20]}"


def state_folder() -> Path:
    """Return the folder of what nbtrain remembers for this user, across projects."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "nbtrain"


def digest(value: Any) -> str:
    """Return a short, stable hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
