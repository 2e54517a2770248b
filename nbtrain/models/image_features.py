"""A frozen encoder's features, computed once for each image into a memory-mapped cache that runs share."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from nbtrain.core.errors import InputError
from nbtrain.core.files import locked
from nbtrain.core.text import size_text
from nbtrain.data.images import BadImage, Picture, key_of
from nbtrain.training.context import Context

_KEY_BYTES, _FORMAT = 16, 1


class Features(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """Return the number of places and their width."""

    def key(self) -> str: ...

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        """Yield, batch by batch, each image's features, or what is wrong with it."""


class FeatureCache:
    """Two files that only grow: rows of float16, and a key for each whole row. A stopped run loses nothing."""

    def __init__(self, cache: Path, source: Features) -> None:
        self._source, self._shape = source, source.shape
        self._row_bytes = 2 * self._shape[0] * self._shape[1]
        self._folder = cache / "features" / f"{source.key()}-{self._shape[0]}-{_FORMAT}"
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in ("keys", "rows"):
            (self._folder / name).touch()

    def fill(self, pictures: Sequence[Picture], context: Context) -> tuple[np.ndarray, dict[int, str]]:
        """Return each picture's row in `array`, and the problems of those that have none. The ranks share the work."""
        keys, known = [key_of(picture) for picture in pictures], self._known()
        # The first rank's view counts, since another run may be adding rows.
        todo = context.ranks.gather([place for place, key in enumerate(keys) if key not in known])[0]
        self._announce(len(todo), len(keys), context)
        mine, done = todo[context.rank :: context.world_size], 0
        problems: dict[int, str] = {}
        for batch in self._source.encoded([pictures[place] for place in mine]):
            results = dict(zip(mine[done : done + len(batch)], batch, strict=True))
            problems |= {place: str(result) for place, result in results.items() if isinstance(result, BadImage)}
            self._append({keys[place]: result for place, result in results.items() if not isinstance(result, BadImage)})
            done += len(batch)
            context.report.progress(
                "Encoding the images", done=min(done * context.world_size, len(todo)), total=len(todo), unit="images"
            )
        problems = {place: problem for part in context.ranks.gather(problems) for place, problem in part.items()}
        known = self._known()
        return np.array([known.get(key, -1) for key in keys]), problems

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        """Yield the features as the source gives them, which sees only the images that are new."""
        keys, known = [key_of(picture) for picture in pictures], self._known()
        rows = self.array() if known else np.empty(0)
        new = self._source.encoded([picture for picture, key in zip(pictures, keys, strict=True) if key not in known])
        results = (result for batch in new for result in batch)
        for key in keys:
            result = torch.from_numpy(rows[known[key]].copy()) if key in known else next(results)
            if key not in known and not isinstance(result, BadImage):
                self._append({key: result})
            yield [result]

    def array(self) -> np.ndarray:
        rows = (self._folder / "keys").stat().st_size // _KEY_BYTES
        return np.asarray(np.memmap(self._folder / "rows", np.float16, "r", shape=(rows, *self._shape)))

    def _announce(self, new: int, wanted: int, context: Context) -> None:
        size, free = new * self._row_bytes, shutil.disk_usage(self._folder).free
        if size > free:
            raise InputError(
                f"The features of {new:,} images need {size_text(size)}, and the disk has {size_text(free)} free. "
                "Free some space, set NBTRAIN_DIR, or use fewer images with --limit."
            )
        if new:
            context.report.note(
                f"Encoding {new:,} of {wanted:,} images once, into {size_text(size)} of cache that later runs share."
            )
            context.report.progress("Encoding the images", done=0, total=new, unit="images")
        else:
            context.report.note(f"All {wanted:,} images were already encoded in the cache.")

    def _known(self) -> dict[bytes, int]:
        with locked(self._folder / "lock"):
            keys = (self._folder / "keys").read_bytes()[: self._whole_rows() * _KEY_BYTES]
        return {keys[start : start + _KEY_BYTES]: start // _KEY_BYTES for start in range(0, len(keys), _KEY_BYTES)}

    def _whole_rows(self) -> int:
        keys, rows = ((self._folder / name).stat().st_size for name in ("keys", "rows"))
        return min(keys // _KEY_BYTES, rows // self._row_bytes)

    def _append(self, rows: dict[bytes, torch.Tensor]) -> None:
        with locked(self._folder / "lock"):
            count = self._whole_rows()
            contents = {
                "rows": b"".join(row.contiguous().numpy().tobytes() for row in rows.values()),
                "keys": b"".join(rows),
            }
            for (name, content), each in zip(contents.items(), (self._row_bytes, _KEY_BYTES), strict=True):
                with (self._folder / name).open("ab") as file:
                    file.truncate(count * each)  # Whatever a killed writer left.
                    file.write(content)
