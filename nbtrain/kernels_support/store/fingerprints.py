"""Know data and models by their content. A large file is known by size and time until a worker has hashed it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbtrain.core.files import digest, read_json, sha256_of, write_json
from nbtrain.models.folders import MANIFEST, descriptions_in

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
            "sha256": sha256_of(path) if quick else None,
        }
        for path in paths
    ]


def locate(stamp: Stamp, base: Path) -> Path:
    """A copy of a project has its own data, even while the original is still there."""
    beside = Path(os.path.normpath(base / stamp["relative"]))
    return beside if beside.exists() else Path(stamp["path"])


def content_key(stamp: Stamp) -> Any:
    return stamp["sha256"] or [stamp["path"], stamp["size"], stamp["mtime_ns"]]


def remember_hash(stamp: Stamp, cache: Path) -> None:
    """Hash a large file once, so that it is still recognised after it is touched or copied."""
    if not stamp["sha256"] and _is_untouched(stamp) and not _memo(stamp, cache).exists():
        _memo(stamp, cache).parent.mkdir(parents=True, exist_ok=True)
        write_json(_memo(stamp, cache), sha256_of(Path(stamp["path"])))


def has_content(path: Path, stamp: Stamp, cache: Path) -> bool:
    """Say whether the file at `path` is the one that was stamped."""
    if not path.is_file() or path.stat().st_size != stamp["size"]:
        return False
    is_where_it_was = str(path) == stamp["path"] or not Path(stamp["path"]).exists()
    if not stamp["sha256"] and is_where_it_was and path.stat().st_mtime_ns == stamp["mtime_ns"]:
        return True
    return (known := known_hash(stamp, cache)) is not None and known == sha256_of(path)


def known_hash(stamp: Stamp, cache: Path) -> str | None:
    known: str | None = stamp["sha256"] or read_json(_memo(stamp, cache))
    return known


def stamp_set(paths: Sequence[str]) -> Stamp:
    """Return one stamp for all the files that some data refers to, such as images, wherever their folder lies."""
    times, size = _times(paths)
    return {"times": times, "sha256": _hash_set(paths) if size <= _QUICK_BYTES else None}


def remember_set_hash(paths: Sequence[str], stamp: Stamp, cache: Path) -> None:
    if not set_hash(stamp, cache) and _times(paths)[0] == stamp["times"]:
        (cache / "hashes").mkdir(parents=True, exist_ok=True)
        write_json(cache / "hashes" / stamp["times"], _hash_set(paths))


def set_hash(stamp: Stamp, cache: Path) -> str | None:
    known: str | None = stamp["sha256"] or read_json(cache / "hashes" / stamp["times"])
    return known


def set_has_content(paths: Sequence[str], stamp: Stamp, cache: Path) -> bool:
    if not stamp["sha256"] and _times(paths)[0] == stamp["times"]:
        return True
    return (known := set_hash(stamp, cache)) is not None and known == _hash_set(paths)


def _times(paths: Sequence[str]) -> tuple[str, int]:
    described = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]
    return digest(described), sum(size for size, _ in described)


def _hash_set(paths: Sequence[str]) -> str:
    return digest([sha256_of(Path(path)) if os.access(path, os.R_OK) else None for path in paths])


def folder_key(folder: Path) -> str:
    """Return a key for a model's folder, whose weights are too large to hash at launch."""
    # An export's card has timings, which differ each time that the same model is exported.
    described = descriptions_in(folder)
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name not in described)
    files = [path for path in files if path.name != MANIFEST or b"{" not in path.read_bytes()]  # It digests the card.
    return digest([[path.name, path.stat().st_size, _hash_or_time(path)] for path in files])


def _hash_or_time(path: Path) -> Any:
    return sha256_of(path) if path.stat().st_size <= _QUICK_BYTES // 4 else path.stat().st_mtime_ns


def _is_untouched(stamp: Stamp) -> bool:
    path = Path(stamp["path"])
    return path.exists() and (path.stat().st_size, path.stat().st_mtime_ns) == (stamp["size"], stamp["mtime_ns"])


def _memo(stamp: Stamp, cache: Path) -> Path:
    return cache / "hashes" / digest(content_key(stamp))
