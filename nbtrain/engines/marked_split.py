"""Give a run the evaluation and test data that a column of its DATA marks."""

import dataclasses
from typing import Any

from nbtrain.core.errors import counted
from nbtrain.data.columns import quoted
from nbtrain.data.findings import Findings
from nbtrain.data.parts import TEST, TRAIN, VALIDATION, marking_column, parts_of, with_part


def with_parts_found(options: Any, findings: Findings) -> Any:
    """Look for the column unless it is named, and then obey it."""
    if options.split_column is not None:
        return with_parts(options, findings)
    used = [*options.named_columns, options.group]
    if not (column := marking_column(options.data, options.read_hints, used)):
        return options
    parted = with_parts(dataclasses.replace(options, split_column=column), findings, is_named=False)
    if not parted.data.part:
        return options
    findings.choices.append(f"--split-column {quoted(column)}")
    return parted


def with_parts(options: Any, findings: Findings, *, is_named: bool = True) -> Any:
    """Train on the rows that are marked so. The others are evaluated and tested, unless flags say what is."""
    if not options.split_column:
        return options
    parts = parts_of(options.data, options.split_column, options.read_hints, is_named=is_named)
    if TRAIN not in parts or not parts.keys() & {VALIDATION, TEST}:
        return options
    shapes_split = options.split_by or getattr(options, "stratify", None)
    changes = {"data": parts[TRAIN].source}
    if getattr(options, "folds", None) and VALIDATION in parts:  # Folds evaluate all of these rows in turn.
        trained, validated = parts[TRAIN].source.part, parts.pop(VALIDATION).source.part
        assert trained and validated
        changes["data"] = with_part(
            options.data, dataclasses.replace(trained, values=trained.values | validated.values)
        )
    for part, name, is_free in (
        (VALIDATION, "eval", options.eval is None and not shapes_split),
        (TEST, "test", options.test is None),
    ):
        if part not in parts:
            continue
        marked = f"{options.data.name}: {options.split_column} marks {counted(parts[part].rows, 'row')} as {part}"
        if lacking := sorted(parts[TRAIN].filled - parts[part].filled - parts[TRAIN].patchy):
            findings.notes.append(f"{marked}. They have no {lacking[0]}, and are left out.")
        elif is_free:
            changes[name] = parts[part].source
            findings.notes.append(f"{marked}, and those are the --{name} data.")
        else:
            findings.notes.append(f"{marked}. They are left out, since a flag chooses other {name} rows.")
    return dataclasses.replace(options, **changes)
