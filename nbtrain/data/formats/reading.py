"""What a format's reader is told, and what it has to say besides its rows."""

from dataclasses import dataclass, field

from nbtrain.core.errors import counted
from nbtrain.data.kinds import Kind
from nbtrain.data.sources import ReadHints


@dataclass
class Declared:
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, None] = field(default_factory=dict)
    """Fields of the file that became no column."""
    roles: dict[str, str] = field(default_factory=dict)
    """What the format itself says, by the name of the flag that would say the same."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """Columns whose numbers stand for these classes."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    """The columns that --types names."""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Reading:
    hints: ReadHints
    known_columns: tuple[str, ...] = ()
    """Names that the user has typed, or that the training data had."""
    declared: Declared = field(default_factory=Declared)
    is_raw: bool = False
    """Whether the records go to --map, which can make its own sense of a line with too few fields."""

    def note_layout(self, name: str, preamble: int, headed: bool) -> None:
        if preamble:
            self.declared.note(f"{name}: skipped {counted(preamble, 'line')} above the table.")
        if not headed and self.hints.header is None:
            self.declared.note(f"{name} has no header, so its columns are 0, 1 and so on. --header overrides that.")
