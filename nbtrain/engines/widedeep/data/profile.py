"""Look at the head of the data and decide what each column is. It runs in the kernel as a check, and in the worker."""

import dataclasses

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.core.options import flag_of
from nbtrain.data.columns import VERDICT, Table, find_column, has_verdicts, quoted, rejected, unused_fields, with_fields
from nbtrain.data.findings import Findings, show_kinds
from nbtrain.data.kinds import NUMBER, is_named_as_id
from nbtrain.data.labels import label_key
from nbtrain.data.reader import declare_types
from nbtrain.data.sources import Source
from nbtrain.data.values import as_numbers, is_missing, is_several, typed
from nbtrain.engines.widedeep.data.cells import TIME_FORMS, slot_values
from nbtrain.engines.widedeep.data.forms import case_matters, libfm_slots, slots_of
from nbtrain.engines.widedeep.data.schema import Schema, Slot, Target
from nbtrain.engines.widedeep.data.targets import given_labels, known_classes, reader_of
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.training.evaluation import auc

SAMPLE_ROWS = 100_000
_SAMPLE_BYTES = 200 << 20
_ROWS_OF_A_LARGE_GROUP = 30
_KIND_OF_FORM = {"words": "text", "vector": "number, list", **dict.fromkeys(TIME_FORMS, "time")}
_HIDDEN_SIZE = [256, 128]
_BUCKETS, _LEAST_BUCKET_ROWS = 64, 25
_LEAK_AUC, _LEAK_ROWS = 0.99, 10_000


def sample(options: WideDeepOptions, rows: int, findings: Findings) -> Table:
    """Sample all through a frame, or through as much of the files as is quick to read."""
    reader, frame, whole = reader_of(options), options.data.frame, True
    if frame is None:
        chunks, whole = reader.head(rows if rows < SAMPLE_ROWS else 1 << 62, min(rows, 20_000), _SAMPLE_BYTES)
        frame = pd.concat(chunks) if chunks else pd.DataFrame()
        findings.notes += reader.declared.notes
    if frame.empty:
        raise InputError(f"{options.data.name} has no rows.")
    if len(frame) > rows:
        frame, whole = frame.iloc[np.linspace(0, len(frame) - 1, rows).astype(int)], False
    reader.declared.roles["format"] = reader.format or ""
    table = Table(options.data.name, with_fields(frame, given_labels(options)), whole, reader.declared)
    declare_types(table, options.read_hints)
    return table


def build_schema(
    table: Table, targets: list[Target], options: WideDeepOptions, findings: Findings, *, is_final: bool = True
) -> Schema:
    """Unless the table `is_final`, more rows may yet settle what it leaves in doubt."""

    def named(flag: str) -> list[str] | None:
        given = getattr(options, flag)
        return None if given is None else [find_column(table, name, f"--{flag}") for name in given]

    wide, deep, ignored, codes, quantities = map(named, ("wide", "deep", "ignore", "categorical", "numeric"))
    crosses = [[find_column(table, name, "--cross") for name in cross.split(":")] for cross in options.cross or ()]
    if any(len(parts) < 2 for parts in crosses):
        raise InputError("--cross joins columns with a colon, as in --cross city:device.")
    asked = {
        *(wide or ()),
        *(deep or ()),
        *(codes or ()),
        *(quantities or ()),
        *(name for parts in crosses for name in parts),
    }
    labels = [target.label for target in targets]
    weight, rank_by = row_columns(table, options)
    if clash := [name for name in labels if name in (*asked, weight, rank_by)]:
        raise InputError(f"{quoted(clash[0])} is the label, so no other flag can name it.")
    if rank_by and table.whole:
        _look_at_groups(table.frame[rank_by], options, findings)
    if weight and weight not in asked:
        ignored = [*(ignored or ()), weight]
    moment = options.split_by and find_column(table, options.split_by, "--split-by")
    types = {
        find_column(table, name, "--types"): kind.partition(":")[0] for name, kind in options.read_hints.types.items()
    }

    truths = {one.label: known_classes(table.frame[one.label], one) for one in targets if one.classes}
    slots: list[Slot] = []
    rows = []
    marks = [VERDICT] if VERDICT not in asked and has_verdicts(table.frame, labels) else []
    for name, column in table.frame.items():
        in_wide, in_deep = (part is None or name in part for part in (wide, deep))
        if name in (*labels, *marks) or name in (ignored or ()) or not (in_wide or in_deep or name in asked):
            continue
        given, kind = types.get(str(name)), table.kind(str(name))
        kind = kind.settled(table.name) if is_final else kind
        is_libfm = table.declared.roles.get("format") == "libfm"
        forms = libfm_slots(column, given) if is_libfm else slots_of(column, kind, given)
        forms = [form for form in forms if form.name not in labels]
        if name == moment and name not in asked:  # Later times are all unseen, unlike their hours and weekdays.
            forms = [form for form in forms if form.form in TIME_FORMS[1:]]
        elif not forms:
            findings.notes.append(f"Left out {name}, which holds objects or lists that no slot can take.")
        elif forms[0].form == "list" and forms[0].key and not given:
            findings.notes.append(
                f"{name} holds lists, with {forms[0].key!r} between their values. "
                f"--types {quoted(str(name))}=category would keep each cell whole."
            )
        values, is_asked = slot_values(table.frame, forms), name in asked or bool(given)
        for form in forms:
            described = _Column(values[form.name], form)
            is_part = form.form in ("vector", "libfm field")
            if form.form in TIME_FORMS[1:] and described.distinct < 2 and (table.whole or form.form == "hour"):
                continue
            if not is_asked and not is_part and (reason := described.reason_to_drop(table.whole)):
                findings.notes.append(
                    f"Left out {form.name}, which {reason}. --types {quoted(str(name))}={form.kind} would keep it."
                )
                continue
            slots.append(described.slot(in_wide, in_deep))
            if form.form != "vector" or form is forms[0]:
                rows.append(
                    {
                        "slot": name if form.form == "vector" else form.name,
                        "kind": _KIND_OF_FORM.get(form.form) or form.kind + ", list" * described.has_lists,
                        "values": len(forms) if form.form == "vector" else described.distinct,
                        "missing": f"{described.missing.mean():.1%}",
                    }
                )
            _warn(described, str(name), is_asked, truths, findings)
    if absent := [name for parts in crosses for name in parts if name not in [slot.name for slot in slots]]:
        raise InputError(f"--cross takes columns that are one slot each, and {absent[0]} is not. Leave it out.")
    if marks and (refused := int(rejected(table.frame).sum())):
        findings.notes.append(
            f"Rows whose {VERDICT} is reject or ignore count as having no label ({refused:,} so far)."
        )
    read = [slot.name if slot.form == "field" else slot.source for slot in slots]
    findings.add_unused(
        unused_fields(table, [*read, *labels, *marks, *options.split_settings.columns(table), weight, rank_by])
    )
    slots += [Slot(":".join(parts), "cross", wide=True, deep=False, parts=parts) for parts in crosses]
    if not any(slot.wide or slot.deep for slot in slots):
        raise InputError(f"{table.name} has no column to learn from besides the label. {' '.join(findings.notes)}")
    show_kinds(findings, table, options.read_hints)
    findings.tables["Slots" if table.whole else f"Slots, in {counted(len(table.frame), 'sampled row')}"] = pd.DataFrame(
        rows
    )
    return Schema(
        slots,
        labels[0],
        targets[0].classes,
        list(table.frame.columns),
        options.embed_size or 8,
        options.optimizer or "adagrad",
        "tower" if options.tower else options.arch or "widedeep",
        _HIDDEN_SIZE if options.hidden_size is None else options.hidden_size,
        options.split,
        targets,
        weight,
        rank_by,
    )


def plain_slots(table: Table, name: str) -> list[Slot]:
    """Return a column's slots as they are without flags. It has none if it is constant, or new in every row."""
    forms = slots_of(table.frame[name], table.kind(name).settled(table.name), None)
    values = slot_values(table.frame.iloc[:: len(table.frame) // SAMPLE_ROWS + 1], forms)
    columns = (_Column(values[form.name], form) for form in forms)
    return [column.slot(True, True) for column in columns if not column.reason_to_drop(True)]


def _look_at_groups(column: pd.Series, options: WideDeepOptions, findings: Findings) -> None:
    name, sizes = quoted(str(column.name)), column.astype(str).value_counts()
    if sizes.max() < 2:
        raise InputError(
            f"No two rows share a value of {name}, so --rank-by has nothing to rank. Name a query or a user."
        )
    is_random = not (options.shaping_columns or isinstance(options.eval, Source))
    if is_random and sizes.median() < _ROWS_OF_A_LARGE_GROUP:
        findings.warnings.append(
            f"A value of {name} usually has {counted(int(sizes.median()), 'row')}, and a random split leaves few of "
            f"them to rank. Add --group {name} to hold out whole groups."
        )


def row_columns(table: Table, options: WideDeepOptions) -> tuple[str | None, str | None]:
    """Return the columns of --weight and --rank-by."""
    return (
        options.weight and find_column(table, options.weight, "--weight"),
        options.rank_by and find_column(table, options.rank_by, "--rank-by"),
    )


def _warn(described: "_Column", column: str, is_asked: bool, truths: dict[str, np.ndarray], findings: Findings) -> None:
    if not is_asked and described.has_units():
        findings.warnings.append(
            f"{described.name} looks like numbers with a unit or separators, as in {described.counts.index[0]!r}, and "
            f"is read as categories. Make them plain numbers with --map, or add --types {quoted(column)}=category."
        )
    if not is_asked and described.has_lists and described.is_quantity and (described.counts.index % 1 != 0).any():
        findings.warnings.append(
            f"{described.name} holds lists of decimals that differ in length, so each value is read as an id. "
            f"Give them one length to have them read as numbers, or add --types {quoted(column)}=list."
        )
    for label in (label for label, truth in truths.items() if described.leaks(truth)):
        findings.warnings.append(
            f"{described.name} alone all but gives {label if len(truths) > 1 else 'the label'}. "
            f"If it is not known at prediction time, add --ignore {quoted(column)}."
        )


def continued(earlier: Schema, options: WideDeepOptions) -> Schema:
    """Return an earlier model's schema, for training on. Only the optimiser, weights and groups may change."""
    if (earlier.arch == "tower") != bool(options.tower):
        raise InputError(
            "--model was trained with a --tower. Give the same one."
            if earlier.arch == "tower"
            else "--model has no --tower. Leave it out."
        )
    tasks = ["classify" if target.classes else "regress" for target in earlier.targets]
    kept = {name: getattr(earlier, name) for name in ("embed_size", "arch", "hidden_size")}
    kept |= {
        "label": ",".join(earlier.label_columns),
        "task": tasks if len(options.task or ()) > 1 or len(set(tasks)) > 1 else tasks[:1],
    }
    positives = [target.labels.names[1] for target in earlier.targets if target.classes]
    kept["positive"] = ",".join(positives if "," in (options.positive or "") else dict.fromkeys(positives))
    for name, value in kept.items():
        if getattr(options, name) is not None and label_key(getattr(options, name)) != label_key(value):
            raise InputError(f"--model has {flag_of(name)} {value}, which cannot change. Leave the flag out.")
    return dataclasses.replace(
        earlier,
        optimizer=options.optimizer or earlier.optimizer,
        split=options.split,
        weight=options.weight,
        rank_by=options.rank_by,
    )


class _Column:
    """A slot's values in the sampled rows."""

    def __init__(self, column: pd.Series, form: Slot) -> None:
        self.form, self.name, self.missing = form, str(column.name), is_missing(column)
        self.has_lists = column.dtype == object and any(map(is_several, column))
        self.numbers = None
        if form.kind == NUMBER:
            self.numbers = as_numbers(column, f"Mend it, or add --types {quoted(form.source)}=category")
            self.missing = np.isnan(self.numbers)
            self.values = pd.Series(self.numbers[~self.missing])
        else:
            self.values = typed(
                (column[~self.missing].explode() if self.has_lists else column[~self.missing]).infer_objects()
            )
        self.is_quantity = pd.api.types.is_numeric_dtype(self.values) and not pd.api.types.is_bool_dtype(self.values)
        self.folds_case = form.kind != NUMBER and form.form not in ("words", *TIME_FORMS) and "libfm" not in form.form
        if not self.is_quantity:
            self.values = self.values.astype(str).str.strip()
            distinct = pd.Index(self.values.unique())
            self.folds_case &= not case_matters(distinct, is_named_as_id=is_named_as_id(self.name))
        self.counts = self.values.value_counts()
        is_folded = self.folds_case and not self.is_quantity
        self.distinct = self.counts.index.str.lower().nunique() if is_folded else len(self.counts)

    def has_units(self) -> bool:
        if self.is_quantity or self.distinct < 30:
            return False
        return bool(self.values.iloc[:1000].str.fullmatch(r"\D{0,4}\d+[.,][\d.,]+\s?\D{0,5}").mean() > 0.5)

    def reason_to_drop(self, whole: bool) -> str | None:
        if whole and self.distinct + self.missing.any() < 2:
            return "is constant"
        if self.has_lists or self.distinct < len(self.missing) or self.distinct < 50 or self.has_units():
            return None
        counts_up = self.is_quantity and self.values.max() - self.values.min() == self.distinct - 1
        return "has a new value in every row, as a row id does" if self.numbers is None or counts_up else None

    def slot(self, wide: bool, deep: bool) -> Slot:
        slot = dataclasses.replace(self.form, wide=wide, deep=deep, folds_case=self.folds_case)
        if self.numbers is None:
            return dataclasses.replace(slot, usual=str(self.counts.index[0]) if self.distinct else "")
        values, counts = np.unique(self.numbers[np.isfinite(self.numbers)], return_counts=True)
        if not len(values):
            return dataclasses.replace(slot, edges=[0.0], ranks=[0.0])
        # Buckets of equal size among the values other than the commonest, which is often a zero in most rows.
        size = max((counts.sum() - counts.max()) / _BUCKETS, _LEAST_BUCKET_ROWS)
        starts, filled = [0], 0
        for position, count in enumerate(counts.tolist()):
            if filled >= size or (filled and count >= size):
                starts.append(position)
                filled = 0
            filled += count
        quantiles = (np.cumsum(counts) - counts / 2) / counts.sum()
        ranks = ((quantiles[starts] - 0.5) * 12**0.5).round(4)
        median = values[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
        return dataclasses.replace(slot, edges=values[starts].tolist(), ranks=ranks.tolist(), usual=f"{median:.15g}")

    def leaks(self, truth: np.ndarray) -> bool:
        """Say whether rates learned on the even rows rank the odd ones almost perfectly."""
        if self.has_lists or len(truth) < 100:
            return False
        rows = np.arange(0, len(truth), len(truth) // _LEAK_ROWS + 1)
        codes = np.zeros(len(truth), dtype=int)
        codes[~self.missing] = 1 + pd.factorize(self.values, use_na_sentinel=False)[0]
        learn, check = rows[::2], rows[1::2]
        rates = (
            pd.Series(truth[learn]).groupby(codes[learn]).mean().reindex(codes[check]).fillna(truth.mean()).to_numpy()
        )
        scores = [rates] if self.numbers is None else [rates, np.nan_to_num(self.numbers[check])]
        return any(abs(auc(truth[check] == 1, score) - 0.5) > _LEAK_AUC - 0.5 for score in scores)
