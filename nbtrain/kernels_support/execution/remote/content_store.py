"""The files that were sent to this machine, by their hash. Runs hold links to them."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from nbtrain.core.errors import InputError
from nbtrain.core.files import link_file, locked, sha256_of

Target = tuple[Path, bool]
"""Where some content is wanted, and whether as a copy."""
_WORTH_FINDING = 1 << 20


class ContentStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._awaited: dict[str, list[Target]] = defaultdict(list)
        self._parts = folder

    def offer(self, files: list[tuple[Path, str, int, bool]], parts: Path, results: Iterable[Path]) -> dict[str, int]:
        """Place what is here, and return how much has come of each hash that is not.

        `parts` is the folder for unfinished transfers, and `results` are files that this machine made itself.
        """
        self._parts = parts
        self._awaited.clear()
        for folder in (self._folder, parts):
            folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder / ".lock"):
            self._adopt(results, {size for _, key, size, _ in files if not (self._folder / key).exists()})
            for target, key, _, is_copied in files:
                if (self._folder / key).exists():
                    self._place(key, target, is_copied)
                else:
                    self._awaited[key].append((target, is_copied))
        return {key: (parts / key).stat().st_size if (parts / key).exists() else 0 for key in self._awaited}

    def put(self, key: str, offset: int, content: bytes, is_last: bool) -> None:
        with (part := self._parts / key).open("ab") as file:
            file.truncate(offset)
            file.write(content)
        if not is_last:
            return
        if sha256_of(part) != key:
            part.unlink()
            raise InputError(f"{self._awaited[key][0][0].name} changed while it was being sent. Run the line again.")
        with locked(self._folder / ".lock"):
            part.replace(self._folder / key)
            for target, is_copied in self._awaited.pop(key):
                self._place(key, target, is_copied)

    def drop_unused(self) -> None:
        if self._folder.exists():
            with locked(self._folder / ".lock"):
                for path in self._folder.glob("[!.]*"):
                    if path.stat().st_nlink == 1:
                        path.unlink()

    def _adopt(self, results: Iterable[Path], sizes: set[int]) -> None:
        """A checkpoint that went home from here need not come back."""
        if sizes := {size for size in sizes if size >= _WORTH_FINDING}:
            for path in results:
                try:
                    if path.stat().st_size in sizes:
                        os.link(path, self._folder / sha256_of(path))
                except OSError:  # It is known already, or its run has just pruned it.
                    continue

    def _place(self, key: str, target: Path, is_copied: bool) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        (shutil.copyfile if is_copied else link_file)(self._folder / key, target)
