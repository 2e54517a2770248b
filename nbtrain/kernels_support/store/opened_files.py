"""The user's files that a reward, a metric or another function of theirs reads. They are inputs of the run too."""

import os
import re
import site
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any

from nbtrain.core.files import digest, read_json, write_json
from nbtrain.kernels_support.store import fingerprints
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.user_modules import INSTALLED

_LIBRARIES = (*INSTALLED, site.getusersitepackages(), str(Path(__file__).parents[2]) + os.sep)
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/")
_READS = ("open", "sqlite3.connect", "os.listdir", "os.scandir")
_MAY_BE_PATH, _SUFFIX = re.compile(r"[\w~./][\w~./ ()+=-]{0,200}"), re.compile(r"\w\.[a-z]\w{1,11}$")
_MOST_TEXTS, _MOST_FOLDERS = 1000, 10
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Watcher:
    """Notes each such file the first time that it is opened, through Python's audit events."""

    def __init__(self, folder: RunFolder, stage: str, rank: int) -> None:
        self._path, self._root = folder.stage(stage) / f"opened-{rank}.json", folder.path.parent
        self._stamps: dict[str, fingerprints.Stamp | None] = read_json(self._path, {})
        """None for a file that the function writes too, such as its log or its cache."""
        caches = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")]
        # A home's hidden folders hold caches and credentials, which change without changing any answer.
        self._ignored = (*_LIBRARIES, *_SYSTEM, f"{Path.home()}/.")
        self._ignored += (f"{folder.path}/", f"{folder.cache}/", *filter(None, caches))
        self._noting = threading.RLock()

    def start(self) -> None:
        sys.addaudithook(self._hear)

    @contextmanager
    def noting_named(self, texts: Iterable[str]) -> Iterator[None]:
        """Also note the files that these texts name, since compiled code opens them without an audit event."""
        short = list(islice((text for text in texts if _MAY_BE_PATH.fullmatch(text)), _MOST_TEXTS))
        folders = [".", *(folder for text in short if os.path.isdir(folder := os.path.expanduser(text)))]  # noqa: PTH111, PTH112
        names = [os.path.expanduser(text) for text in short if _SUFFIX.search(text)]  # noqa: PTH111
        paths = {os.path.abspath(Path(folder, name)) for folder in folders[:_MOST_FOLDERS] for name in names}  # noqa: PTH100
        before = {path: _stamp(Path(path), self._root) for path in paths if self._is_data(path)}
        try:
            yield
        finally:
            with self._noting, suppress(OSError):
                # What has changed meanwhile is taken for the function's own output.
                named = {path: old if old == _stamp(Path(path), self._root) else None for path, old in before.items()}
                self._stamps = named | self._stamps | {path: None for path in named if named[path] is None}
                if named:
                    write_json(self._path, self._stamps, durable=False)

    def _is_data(self, path: str) -> bool:
        is_code = path.endswith((".py", ".pyc")) or "__pycache__" in path
        return not is_code and not path.startswith(self._ignored)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in (*_READS, "os.rename", "os.remove"):
            return
        given = arguments[1] if event == "os.rename" else arguments[0]
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(given))  # noqa: PTH100
        if not self._is_data(path) or not _is_called_by_user(sys._getframe(1)):
            return
        writes = event not in _READS or (event == "open" and bool(arguments[2] & _WRITING))
        with self._noting, suppress(OSError):
            if path in self._stamps and (not writes or self._stamps[path] is None):
                return
            self._stamps[path] = None  # Stamping opens it too.
            self._stamps[path] = None if writes else _stamp(Path(path), self._root)
            if writes and os.path.dirname(path) in self._stamps:  # noqa: PTH120
                self._stamps[os.path.dirname(path)] = None  # noqa: PTH120
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._path, self._stamps, durable=False)


def named_nearby(texts: Iterable[str]) -> list[str]:
    """Return the texts that name a file in or under the working folder. Hidden ones often hold keys."""
    paths = (Path(text) for text in islice(filter(_MAY_BE_PATH.fullmatch, texts), _MOST_TEXTS) if _SUFFIX.search(text))
    nearby = (path for path in paths if not any(part.startswith((".", "/", "~")) for part in path.parts))
    return [str(path) for path in nearby if path.is_file()]


def changed_files(folder: RunFolder, stage: str = "*", *, or_appeared: bool = True) -> Iterator[Path]:
    """Yield those that a stage's functions read, and that are now otherwise."""
    noted = [read_json(path) for path in folder.path.glob(f"stages/{stage}/opened-*.json")]
    written = {name for stamps in noted for name, stamp in stamps.items() if stamp is None}
    for stamp in (stamp for stamps in noted for name, stamp in stamps.items() if name not in written):
        path = fingerprints.locate(stamp, folder.path.parent)
        if "size" in stamp:
            is_changed = not fingerprints.has_content(path, stamp, folder.cache)
        elif "listing" in stamp:
            is_changed = not path.is_dir() or _listing(path) != stamp["listing"]
        else:
            is_changed = or_appeared and path.exists()
        if is_changed:
            yield path


def _stamp(path: Path, root: Path) -> fingerprints.Stamp | None:
    place = {"path": str(path), "relative": os.path.relpath(path, root)}
    if path.is_dir():
        # The working folder gains notebooks and runs, and imports list every folder on the search path.
        is_busy = path == Path.cwd() or str(path) in sys.path
        return None if is_busy else place | {"listing": _listing(path)}
    if not path.exists():
        return place
    return fingerprints.stamp_files((path,), root)[0] if path.is_file() else None


def _listing(folder: Path) -> str:
    return digest(sorted(path.name for path in folder.iterdir() if not path.name.startswith(".")))


def _is_called_by_user(frame: FrameType | None) -> bool:
    while frame:
        # A pickled function has lost its code's file name, and a notebook's module never had one.
        module = frame.f_globals
        file = module.get("__file__")
        if file == __file__:
            return False
        is_notebook = file is None and module.get("__name__") == "__main__"
        if is_notebook or (file is not None and not _is_library(str(file))):
            return True
        frame = frame.f_back
    return False


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages/" in file
