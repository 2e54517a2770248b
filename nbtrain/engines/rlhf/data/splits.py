"""Read the data, hold some out, and share the rest among the stages. No tokenizer is needed here."""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.core.files import write_bytes
from nbtrain.data import snapshots
from nbtrain.data.columns import (
    VERDICT,
    Table,
    has_verdicts,
    match_column,
    quoted,
    unheeded_marks,
    unused_fields,
)
from nbtrain.data.copies import connected, copy_numbers, recurring, text_families
from nbtrain.data.findings import Findings, count_rows, show_kinds
from nbtrain.data.joining import are_options, prompt_columns, with_joined
from nbtrain.data.kinds import CATEGORY, TEXT
from nbtrain.data.limits import SENTENCE_CHARACTERS
from nbtrain.data.reader import is_quick, read_head, read_table
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys, group_numbers, held_count, held_out, overlap_left_out, sample_positions
from nbtrain.engines.predictor import Prompt
from nbtrain.engines.rlhf.data.answers import with_keys
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.records import Record, Shape, possible_labels, read_records, recognise, without_targets
from nbtrain.engines.rlhf.data.turns import Markers, Reply, as_reply, tools_of
from nbtrain.engines.rlhf.options import RlhfOptions, stages_of_option
from nbtrain.engines.rlhf.reward_specs import Spec, arguments_of, columns_read, misleading_name, wanted_columns
from nbtrain.engines.rlhf.stages import METHODS, Online
from nbtrain.training.results import EVAL_ROWS

Filter = Callable[[list[Record]], tuple[list[Record], dict[str, pd.Index]]]
"""Keeps the records that fit a model, and gives the others' index by reason."""

FILES = ("train.jsonl", "eval.jsonl")
NAMING_OPTIONS = ("prompt", "chosen", "rejected", "label")
_FEWEST_OPENINGS, _JUDGED_ROWS, _MOST_OPTIONS = 10, 2000, 9


@dataclass
class Splits:
    train: dict[str, list[Record]]
    held: dict[str, list[Record]]
    """The same records for every stage, as far as the stage can use them."""


def markers_of(options: RlhfOptions) -> Markers | None:
    return (options.human_text, options.assistant_text) if options.human_text and options.assistant_text else None


def read(
    source: Source, options: RlhfOptions, findings: Findings, fits: Filter | None = None, *, thorough: bool = True
) -> list[Record]:
    named = [options.prompt, options.chosen, options.rejected, options.label]
    # Another stage's own data need not have what the rewards read.
    is_rewarded = all(
        source is not options.own_data(one)
        for one in options.methods or METHODS.values()
        if not isinstance(one, Online)
    )
    rewards = options.rewards if is_rewarded else []
    known = [*filter(None, named), *options.named_columns, *wanted_columns(rewards)]
    table = read_head(source, options.read_hints, known_columns=known, thorough=thorough)
    is_main = source is options.data
    if is_main:
        show_kinds(findings, table, options.read_hints)
    table, joined = _with_prompt_joined(table, options.prompt, is_required=is_main)
    if not is_main:  # Other data may have its own shape, as the saved splits do.
        named = [name and match_column(table.frame, name) for name in named]
    keep = options.split_settings.columns(table) if is_main else []
    shape = recognise(table, Shape(*named), joined)  # type: ignore[arg-type]
    try:
        rewarded = read_by(rewards, table)
    except InputError:
        if not (is_main and (options.ppo_data or options.grpo_data)):
            raise
        rewards, rewarded = [], []
    shape = shape if options.imitates else without_targets(shape, rewarded)
    records, dropped = read_records(table, shape, markers_of(options), keep, rewarded if rewards else None)
    takes_all = any(callable(spec) and arguments_of(spec).takes_any for spec in rewards)
    _describe(table, shape, [*keep, *(table.frame.columns if takes_all else rewarded)], records, findings)
    findings.notes += [f"The reward reads {listing(rewarded)} of {table.name}."] if rewarded else []
    findings.warnings += filter(None, (misleading_name(spec, list(map(str, table.frame.columns))) for spec in rewards))
    if not options.imitates:  # SFT can learn from a row that has no key.
        records, keyless = with_keys(rewards, records)
        dropped |= keyless
    records, unfit = fits(records) if fits else (records, {})
    count_rows(findings, source.name, len(table.frame), dropped | unfit)
    if not records:
        reasons = ", ".join(
            f"{counted(len(index), 'row')} {reason}" for reason, index in (dropped | unfit).items() if len(index)
        )
        raise InputError(f"{source.name}, read as {shape.described()}, has no usable row: {reasons or 'it is empty'}.")
    return records


def _with_prompt_joined(table: Table, prompt: str | None, *, is_required: bool) -> tuple[Table, tuple[str, ...]]:
    """Other data may have its prompts whole, under a name of its own, but may not lack a part of them."""
    has_parts = any(match_column(table.frame, name) for name in (prompt or "").split(",") if name != "prompt")
    if not prompt or not (is_required or has_parts):
        return table, ()
    table, parts = with_joined(table, prompt, "--prompt")
    return table, tuple(parts)


def whole_prompt(options: RlhfOptions) -> str | None:
    """Return --prompt a,b, if the prompts need a passage or options that stand in other columns."""
    known = [*options.named_columns, *wanted_columns(options.rewards)]
    table = read_table(options.data, options.read_hints, known_columns=known, most_rows=_JUDGED_ROWS)
    shape = recognise(table, Shape(None, options.chosen, options.rejected, options.label))
    if not shape.prompt or table.kind(shape.prompt).name not in (TEXT, CATEGORY) or shape.prompt == "text":
        return None
    rewarded: list[str] = []
    with suppress(InputError):  # Reading the data says what is wrong with a reward's columns.
        rewarded = read_by(options.rewards, table)
    used = [*shape.columns, *rewarded, *options.split_settings.columns(table)]
    names = prompt_columns(table, shape.prompt, [name for name in table.frame.columns if name not in used], "--prompt")
    checked = [name for name in rewarded if f"exact:{name}".casefold() in map(str.casefold, map(str, options.rewards))]
    for key in checked if are_options(names[-1]) else ():
        if table.frame[key].dtype.kind in "iu" and table.frame[key].between(0, _MOST_OPTIONS).all():
            raise InputError(
                f"{table.name}: the {names[-1]} are offered by letter, and {key} holds numbers. If those count the "
                f'{names[-1]} from 0, have --map return {{**record, "{key}": "ABCDEFGHIJ"[record["{key}"]]}}. If they '
                f"are the answers themselves, add --prompt {quoted(*names)}."
            )
    return ",".join(names) if names[1:] else None


def read_by(rewards: list[Spec], table: Table) -> list[str]:
    columns = [str(name) for name in table.frame.columns]
    return list(dict.fromkeys(name for spec in rewards for name in columns_read(spec, columns, table.name)))


def _describe(table: Table, shape: Shape, keep: list[str], records: list[Record], findings: Findings) -> None:
    findings.notes += [f"Read {table.name} as {shape.described()}.", *table.notes]
    findings.add_unused(unused_fields(table, [*shape.columns, *keep, VERDICT if has_verdicts(table.frame) else None]))
    findings.warnings += unheeded_marks(table.frame, findings.unused)
    if not shape.label and not shape.rejected and any(record.reply for record in records):
        for name in possible_labels(table, shape):
            findings.warnings.append(
                f"Every reply is learned, whatever {name} says. If it marks the good ones, add --label {quoted(name)}."
            )
    if shape.zero_is_unrated:
        findings.notes.append(f"{table.name}: {shape.label} has both -1 and 0, so a 0 is neither good nor bad.")
    if shape.label and records and not any(record.reply or record.pairs for record in records):
        findings.warnings.append(f"{table.name}: {shape.label} marks every reply as bad, so none is learned.")
    if masked := sum(turn.get("weight") == 0 for record in records for turn in record.prompt):
        findings.notes.append(f"{table.name}: {counted(masked, 'turn')} with weight 0 stay as context, with no loss.")


def has_only_bare_prompts(options: RlhfOptions) -> bool:
    """Say whether the run only samples replies to plain texts, which a model with no chat template continues."""
    first, *later = options.methods
    if later or not isinstance(first, Online):
        return False
    return all(
        record.is_bare for record in read(options.own_data(first) or options.data, options, Findings(), thorough=False)
    )


def split(
    options: RlhfOptions,
    records: list[Record],
    findings: Findings,
    fits: Filter | None = None,
    *,
    thorough: bool = True,
    only: str | None = None,
) -> Splits:
    """With `only`, other stages may be left without data."""
    assert options.stages
    records = [records[n] for n in sample_positions(len(records), options.limit, options.seed)]
    if isinstance(options.eval, Source):
        held = read(options.eval, options, findings, fits, thorough=thorough)
    elif options.holds_out:
        records, held = _divide(records, options, findings)
    else:
        held = []
    scored = {"evaluation": held}
    if options.test:
        scored["test"] = read(options.test, options, findings, thorough=thorough)
    train = _share(_unseen(records, scored, options.data.name, options, findings), options)
    held_for = {}
    for method in options.methods:
        stage, source = method.name, options.own_data(method)
        if source:
            own = read(source, options, findings, fits, thorough=thorough)
            train[stage] = _unseen(own, scored, source.name, options, findings)
        train[stage], held_for[stage] = method.usable(train[stage]), method.usable(held)
        if isinstance(method, Online) and source and any(record.read for record in train[stage]):
            held_for[stage] = [record for record in held_for[stage] if record.read]
        if source and train[stage] and not held_for[stage] and options.holds_out:
            alone = dataclasses.replace(options, data=source, eval=None, group=None, split_by=None)
            train[stage], held_for[stage] = _divide(train[stage], alone, findings)
        findings.notes += method.data_notes(records, options)
        if only not in (None, stage):
            continue
        if not train[stage]:
            raise InputError(
                f"The {stage} stage needs {method.needs}, and gets none from {(source or options.data).name}. "
                f"Give --{stage}-data, or change --stages."
            )
        if not held_for[stage] and options.holds_out:
            raise InputError(
                f"The {stage} stage is evaluated on {method.needs}, and the held-out data has none. "
                "Give --eval data that has."
            )
    sources = [options.data, options.test, *map(options.own_data, options.methods)]
    if not thorough and not all(is_quick(source) for source in sources if source):  # Only heads were compared.
        findings.overlaps_test = None
    rated = {(_openings(record)[-1], *pair) for record in records for pair in record.pairs}
    if conflicts := sorted({prompt[:60] for prompt, better, worse in rated if (prompt, worse, better) in rated}):
        findings.notes.append(
            f"Training has conflicting preferences for {counted(len(conflicts), 'prompt')}, such as {conflicts[0]!r}."
        )
    sizes = [
        [f"{one.name} ({one.unit})", one.size(train[one.name]), one.size(held_for[one.name])] for one in options.methods
    ]
    table = findings.tables["Stages"] = pd.DataFrame(sizes, columns=["stage", "train", "eval"])
    findings.train_rows, findings.eval_rows = int(table["train"].sum()), len(held)
    return Splits(train, held_for)


def _divide(records: list[Record], options: RlhfOptions, findings: Findings) -> tuple[list[Record], list[Record]]:
    mask = _hold_out(records, options, findings)
    return [records[n] for n in np.flatnonzero(~mask)], [records[n] for n in np.flatnonzero(mask)]


def _hold_out(records: list[Record], options: RlhfOptions, findings: Findings) -> np.ndarray:
    settings, openings = options.split_settings, [_openings(record) for record in records]
    prompts, firsts = [keys[-1] for keys in openings], [keys[0] for keys in openings]
    if options.shaping_columns:
        columns = pd.DataFrame([record.columns for record in records])
        return held_out(Table(options.data.name, columns), Keys(prompts, near=text_families), settings, findings)
    if len(set(firsts)) >= _FEWEST_OPENINGS:  # Dialogues that open alike are mostly parts of one conversation.
        rows = Table(
            options.data.name,
            pd.DataFrame(index=[record.index for record in records] if options.map else range(len(records))),
        )
        return held_out(rows, Keys(firsts, near=text_families), settings, findings)
    if len(set(prompts)) < 2:
        raise InputError(
            f"{options.data.name} has only one prompt, so none can be held out. Give more, or --eval data, or --eval 0."
        )
    return _last_turns(openings, held_count(len(records), settings.fraction(len(records))), options.seed)


def _last_turns(openings: list[list[str]], wanted: int, seed: int) -> np.ndarray:
    """Hold out the ends of a few long conversations, since any later turn would contain a held-out one."""
    prompts = np.array([keys[-1] for keys in openings], dtype=object)
    earlier = {keys[-1]: keys[:-1] for keys in openings}
    continued = Counter(key for keys in earlier.values() for key in keys)
    waiting = list(np.random.default_rng(seed).permutation(np.array(list(earlier), dtype=object)))
    held = np.zeros(len(prompts), dtype=bool)
    while held.sum() < wanted and len(waiting) > 1:
        last = next(prompt for prompt in waiting if not continued[prompt])
        waiting.remove(last)
        continued.subtract(earlier[last])
        held |= prompts == last
    return held


def _openings(record: Record) -> list[str]:
    """Return the dialogue as far as each human turn."""
    turns = [turn for turn in record.whole_prompt or record.prompt if turn["role"] != "system"]
    said = [" ".join(turn["content"][:SENTENCE_CHARACTERS].split()) for turn in turns]
    return ["\n".join(said[: count + 1]) for count in range(0, len(said), 2)]


def _unseen(
    records: list[Record], scored: dict[str, list[Record]], name: str, options: RlhfOptions, findings: Findings
) -> list[Record]:
    """Leave out the records that contain a prompt of the evaluation or the test data."""
    openings = list(map(_openings, records))
    owners = np.repeat(np.arange(len(records)), list(map(len, openings)))
    seen = {}
    for side, others in scored.items():
        found = recurring(list(chain(*openings)), [_openings(record)[-1] for record in others])
        seen[side] = np.bincount(owners[found], minlength=len(records)) > 0
    if seen["evaluation"].all() and not options.keep_overlap:
        raise InputError(
            f"Every prompt of {name} is also an evaluation prompt. Give other --eval data, or leave it out."
        )
    return list(compress(records, ~overlap_left_out(seen, name, options.split_settings, findings)))


def _share(records: list[Record], options: RlhfOptions) -> dict[str, list[Record]]:
    shares = options.shares()
    order = np.random.default_rng(options.seed).permutation(len(records))
    cuts = np.floor(len(records) * np.cumsum(list(shares.values()))[:-1] / sum(shares.values())).astype(int)
    return {
        stage: [records[n] for n in sorted(part)] for stage, part in zip(shares, np.split(order, cuts), strict=True)
    }


def of_stage(options: RlhfOptions, stage: str, folder: Path, findings: Findings, fits: Filter) -> Splits:
    """`folder` is the stage's own, where its split was saved if it has begun before."""
    # Data for other stages is theirs to read, so that changing it leaves this stage's result alone.
    others: dict[str, Any] = {
        name: None for name in vars(options) if name.endswith("_data") and stage not in stages_of_option(name)
    }
    options = dataclasses.replace(options, **others)
    has_begun = any(folder.glob("checkpoints/[!.]*")) and all((folder / name).exists() for name in FILES)
    saved = [list(map(json.loads, (folder / name).read_bytes().splitlines())) for name in FILES if has_begun]
    with suppress(InputError) if has_begun else nullcontext():
        parts = split(options, read(options.data, options, findings, fits), findings, fits, only=stage)
        if not has_begun or saved == [_as_saved(side[stage], stage) for side in (parts.train, parts.held)]:
            return parts
    # A checkpoint counts its place and its reference's scores by row, so the stage goes on with the rows that it had.
    vars(findings).update(vars(Findings()))
    findings.notes.append("A new run would take other rows from this data. This one keeps those that it began with.")
    train, held = ([_from_row(*numbered) for numbered in enumerate(rows)] for rows in saved)
    for record, index in zip(held, snapshots.load(folder / EVAL_ROWS).index, strict=False):
        record.index = index
    return Splits({stage: train}, {stage: held})


def _as_saved(records: list[Record], stage: str) -> Any:
    return json.loads(json.dumps(_as_rows(records, stage), default=str))


def write(records: list[Record], stage: str, path: Path) -> None:
    """Write the records as JSON Lines that --sft-data and its kin read back."""
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in _as_rows(records, stage))
    write_bytes(path, "".join(lines).encode())


def _as_rows(records: list[Record], stage: str) -> list[dict[str, object]]:
    method, rows = METHODS[stage], []
    for record in records:
        turns = [{key: value for key, value in turn.items() if key != "tools"} for turn in record.prompt]
        is_text = len(turns) == 1 and not (record.is_chat and method.keeps_chats)
        prompt: dict[str, object] = {"prompt": record.question if is_text else turns}
        if tools := tools_of(record.prompt):
            prompt["tools"] = tools
        for example in method.saved_rows(record):
            saved = {name: [value.turn] if isinstance(value, Reply) else value for name, value in example.items()}
            rows.append(prompt | {name: value for name, value in saved.items() if name not in prompt})
    return rows


def _from_row(number: int, row: dict[str, Any]) -> Record:
    is_chat = not isinstance(row["prompt"], str)
    prompt = row["prompt"] if is_chat else [{"role": "user", "content": row["prompt"]}]
    prompt = [prompt[0] | {"tools": row["tools"]}, *prompt[1:]] if "tools" in row else prompt
    if "chosen" not in row:
        read = {name: value for name, value in row.items() if name not in ("prompt", "tools")}
        return Record(number, prompt, is_chat=is_chat, row=row, read=read)
    better, worse = (
        as_reply(one[0]) if isinstance(one, list) else one for one in (row["chosen"], row.get("rejected", ""))
    )
    pairs, rated = [(better, worse)] * ("rejected" in row), [(better, row["label"])] if "label" in row else []
    return Record(number, prompt, better, pairs, rated=rated, is_chat=is_chat)


def read_rows(
    source: Source,
    settings: Mapping[str, Any],
    markers: Markers | None,
    *,
    prompts_only: bool = False,
    rewards: Sequence[Spec] = (),
) -> tuple[pd.Index, list[Record | None]]:
    """Return a record for each row, or None where the row is unusable. `settings` are the run's options."""
    given = [settings.get(name) for name in NAMING_OPTIONS]
    table = read_table(source, ReadHints.of(settings), known_columns=[*filter(None, given), *wanted_columns(rewards)])
    table, joined = _with_prompt_joined(table, settings.get("prompt"), is_required=False)
    frame = table.as_written(table.frame.columns).reset_index(drop=True)
    read = read_by(list(rewards), table)
    if list(frame.columns) in (["0", "1"], ["0", "1", "2"]):
        frame.columns = pd.Index(["prompt", "chosen", "rejected"][: frame.shape[1]])
    numbered = Table(table.name, frame)
    shape = recognise(numbered, Shape(*(name if name in frame.columns else None for name in given)), joined)  # type: ignore[arg-type]
    shape = dataclasses.replace(shape, chosen=None, rejected=None) if prompts_only and shape.prompt else shape
    if rewards:  # They get columns with their types, as in training.
        written = {name: column.reset_index(drop=True) for name, column in table.written.items()}
        numbered = Table(
            table.name, frame.assign(**{name: table.frame[name].array for name in written}), written=written
        )
    records = read_records(numbered, without_targets(shape, read), markers, (), read if rewards else None)[0]
    found = {record.index: record for record in records}
    for position, record in found.items():
        record.index = table.frame.index[position]
    return table.frame.index, [found.get(position) for position in range(len(frame))]


def prompts_in(source: Source, settings: Mapping[str, Any], dialogue: Dialogue) -> tuple[pd.Index, list[Prompt | None]]:
    index, records = read_rows(source, settings, dialogue.markers, prompts_only=True)
    return index, [(record.question if dialogue.plain else record.prompt) if record else None for record in records]


def prompt_units(records: Sequence[Record], *, by_group: bool = False) -> np.ndarray:
    """Number the records so that those with one prompt, or of one group, share a number."""
    ties = [copy_numbers([_openings(record)[-1] for record in records])]
    if by_group and (columns := pd.DataFrame([record.columns for record in records])).size:
        ties.append(group_numbers(columns))
    return connected(ties)
