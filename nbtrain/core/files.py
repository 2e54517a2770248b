"""File operations that leave either the old state or the new one, never half of each."""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial"


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` atomically. A durable write also survives a power cut."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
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
    """The file's value, or `default` if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return default


def publish_folder(scratch: Path, target: Path) -> None:
    """Flush a finished folder to disk, then give it its real name."""
    for path in scratch.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    remove_folder(target)
    scratch.rename(target)


def remove_folder(path: Path) -> None:
    """Rename first, so that a crash part-way never leaves half a folder under its real name."""
    doomed = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        path.rename(doomed)
    except FileNotFoundError:
        return
    shutil.rmtree(doomed, ignore_errors=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `target` if the block succeeds."""
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}{PARTIAL}")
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


def digest(value: Any) -> str:
    """A short, stable hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
