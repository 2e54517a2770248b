"""One export from start to finish, for a run or for an earlier export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbtrain.core.errors import InputError, check_keywords
from nbtrain.core.options import Integer, Switch
from nbtrain.core.text import say, size_text
from nbtrain.data.sources import Source, to_source
from nbtrain.export.card import card_text, kind_of, overview_text
from nbtrain.export.check import Skipped, ask_the_run, check_export, described, differs
from nbtrain.export.exporter import Exporter
from nbtrain.export.files import drop_paths, is_theirs, place_base, replacing_export
from nbtrain.models.folders import CARDS, renew_notes, write_record

if TYPE_CHECKING:
    from nbtrain.kernels_support.serving.model_client import ServedModel

Tell = Callable[[str], None]


@dataclass(frozen=True)
class Checking:
    is_on: bool
    data: Source | None
    rows: int | None

    @classmethod
    def of(cls, check: Any, data: Any, rows: Any) -> "Checking":
        try:
            is_on, most = Switch().convert(check), None if rows is None else Integer().convert(rows)
        except ValueError:
            raise InputError("check is True or False, check_rows a number of rows, and check_data any data.") from None
        return cls(is_on, None if data is None else to_source(data, splits=("test", "validation")), most)


@dataclass(frozen=True)
class Part:
    """A model to export."""

    model: "ServedModel"
    exporter: Exporter
    origin: dict[str, Any] | None
    sources: list[Path]
    """The folders of the models that this one was made from."""
    stages: tuple[Path, ...] = ()
    """The folders that may hold its evaluation rows, the likeliest first."""

    def choice(self, options: Mapping[str, Any]) -> dict[str, Any]:
        check_keywords(self.exporter.choose, options, "This model's export")
        return self.exporter.choose(**options)


@dataclass(frozen=True)
class Destination:
    folder: Path
    name: str
    """What the card calls it."""
    on_hub: bool = False
    tell: Tell = say
    require_unneeded: Callable[[Sequence[Path]], None] = lambda paths: None
    """Refuses to have these files changed, if something still needs them."""


def export(parts: Mapping[str, Part], to: Destination, checking: Checking, options: Mapping[str, Any]) -> None:
    """`parts` are by subfolder, and a single model is under ""."""
    choices = {name: part.choice(options) for name, part in parts.items()}
    for source in (source for part in parts.values() for source in part.sources):
        if source.is_relative_to(to.folder):
            raise InputError(f"This would overwrite {source}, which this model was made from. Give another folder.")
    first, records = next(iter(parts.values())).model, {}
    told: list[str] = []
    with replacing_export(to.folder, told.append, to.require_unneeded) as scratch:
        for name, part in parts.items():
            # One server loads them in turn, which saves starting one for each.
            in_turn = replace(part, model=replace(part.model, host=first.host, in_float32=True, is_quiet=True))
            its_own = replace(to, folder=to.folder / name, name=f"{to.name}/{name}" if name else to.name)
            records[name], said = _export_one(in_turn, scratch / name, its_own, choices[name], checking)
            told.extend(said)
        if "" not in parts:
            write_record(scratch, {"parts": list(parts)})
            (scratch / _card_name(to.folder)).write_text(overview_text(to.name, records, CARDS[0]), "utf-8")
    for line in told:
        to.tell(line)


def _export_one(
    part: Part, scratch: Path, to: Destination, choice: dict[str, Any], checking: Checking
) -> tuple[dict[str, Any], list[str]]:
    exporter, model, format = part.exporter, part.model, choice["format"]
    rows = _rows(part, exporter, checking) if checking.is_on else None
    reference = (
        Skipped("check=False was given") if rows is None else ask_the_run(exporter, model, rows, checking.rows, format)
    )
    scratch.mkdir(exist_ok=True)
    notes = exporter.write(model.call, scratch, choice)
    notes += place_base(scratch, to.folder, on_hub=to.on_hub) if format == "adapter" else []
    renew_notes(scratch)
    drop_paths(scratch)
    usage, size = exporter.usage(scratch, format), sum(p.stat().st_size for p in scratch.rglob("*") if p.is_file())
    checks = check_export(exporter, model, scratch, usage, format, reference)
    told = [f"Exported {to.name}: {kind_of(choice)}, {size_text(size)}."]
    for result in checks:  # An example may quote the user's data, so it is only said.
        if model.settings.get("folds") and not checking.data:
            result["trained_on"] = True
        told.append(f"{'Warning: ' * differs(result)}{described(result)} {result.pop('example')}".strip())
    record = {"engine": model.engine, **choice, "bytes": size, "origin": part.origin, "checks": checks, "notes": notes}
    write_record(scratch, record)
    if _card_name(to.folder) != CARDS[0]:
        told.append(f"The {CARDS[0]} of {to.name} is yours, so the new card is {CARDS[1]}.")
    (scratch / _card_name(to.folder)).write_text(card_text(scratch, to.name, record, usage, on_hub=to.on_hub), "utf-8")
    return record, [*told, *notes]


def _rows(part: Part, exporter: Exporter, checking: Checking) -> pd.DataFrame:
    if checking.data:
        return exporter.read(checking.data)
    found = (exporter.held_out(stage) for stage in part.stages)
    return next((rows for rows in found if rows is not None and len(rows)), pd.DataFrame())


def _card_name(target: Path) -> str:
    return CARDS[1] if is_theirs(target / CARDS[0]) else CARDS[0]
