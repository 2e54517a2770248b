"""A source's rows, with what its reader had to say about them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from nbtrain.data.formats.reading import Declared


@dataclass
class Table:
    name: str
    frame: pd.DataFrame
    """A file's rows are numbered from 0, as pandas numbers them. A frame keeps its index."""
    whole: bool = True
    declared: Declared = field(default_factory=Declared)
    written: dict[str, pd.Series] = field(default_factory=dict)
    """The columns that were given a type, as the file has them."""

    @property
    def notes(self) -> list[str]:
        return self.declared.notes

    def as_written(self, names: Iterable[str]) -> pd.DataFrame:
        """The frame with these columns as text for a model: `$1,200.50` and `007` are not numbers there."""
        texts = {name: self.written[name].array for name in names if name in self.written}
        return self.frame.assign(**texts) if texts else self.frame
