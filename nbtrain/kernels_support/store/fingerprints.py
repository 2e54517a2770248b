"""Know data and models by their content. A large file is known by size and time until a worker has hashed it."""

import hashlib
import os
from pathlib import Path
from typing import Any

from nbtrain.core.files import digest, read_json, write_json

_QUICK_BYTES = 100 << 20

Stamp = dict[str, Any]


def stamp_files(paths: tuple[Path, ...], base: Path) -> list[Stamp]:
    """`relative` finds a file again after the whole project has moved."""
    quick = sum(path.stat().st_size for path in paths) <= _QUICK_BYTES
    return [
        {
            "path": str(path),
            "relative": os.path.relpath(path, base),
            "size": path.stat().st_size,
            "mtime_ns": path.stat().st_mtime_ns,
            "sha256": _hash(path) if quick else None,
        }
        for path in paths
    ]


def locate(stamp: Stamp, base: Path) -> Path:
    moved = Path(os.path.normpath(base / stamp["relative"]))
    return Path(stamp["path"]) if Path(stamp["path"]).exists() or not moved.exists() else moved


def content_key(stamp: Stamp) -> Any:
    return stamp["sha256"] or [stamp["path"], stamp["size"], stamp["mtime_ns"]]


def remember_hash(stamp: Stamp, cache: Path) -> None:
    """Hash a large file once, so that it is still recognised after it is touched or copied."""
    if not stamp["sha256"] and _is_untouched(stamp) and not _memo(stamp, cache).exists():
        _memo(stamp, cache).parent.mkdir(parents=True, exist_ok=True)
        write_json(_memo(stamp, cache), _hash(Path(stamp["path"])))


def has_content(path: Path, stamp: Stamp, cache: Path) -> bool:
    """Whether the file at `path` is the one that was stamped."""
    if not path.is_file() or path.stat().st_size != stamp["size"]:
        return False
    if not stamp["sha256"] and str(path) == stamp["path"] and _is_untouched(stamp):
        return True
    known = stamp["sha256"] or read_json(_memo(stamp, cache))
    return known is not None and known == _hash(path)


def folder_key(folder: Path) -> str:
    """For a model's folder, whose weights are too large to hash at launch."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return digest([[path.name, path.stat().st_size, _hash_or_time(path)] for path in files])


def _hash_or_time(path: Path) -> Any:
    return _hash(path) if path.stat().st_size <= _QUICK_BYTES // 4 else path.stat().st_mtime_ns


def _is_untouched(stamp: Stamp) -> bool:
    path = Path(stamp["path"])
    return path.exists() and (path.stat().st_size, path.stat().st_mtime_ns) == (stamp["size"], stamp["mtime_ns"])


def _memo(stamp: Stamp, cache: Path) -> Path:
    return cache / "hashes" / digest(content_key(stamp))


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
