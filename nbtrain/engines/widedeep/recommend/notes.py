"""What a recommender's nbtrain.json holds."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from nbtrain.engines.widedeep.recommend.columns import Columns
from nbtrain.models.folders import read_notes, write_notes


@dataclass(frozen=True)
class Notes:
    columns: Columns
    leader: str
    """The retriever that did best on the evaluation events."""
    penalty: float
    """EASE's, for each event of the log."""
    scaling: list[list[float]]
    """The mean of each of the network's numbers, and then the deviation of each."""
    embed_size: int
    uses_network: bool = False

    def save(self, folder: Path) -> None:
        write_notes(folder, "widedeep", {"recommender": dataclasses.asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "Notes":
        notes = (read_notes(folder, "widedeep") or {})["recommender"]
        return cls(**notes | {"columns": Columns(**notes["columns"])})
