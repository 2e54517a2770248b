"""The model card: a README in the hub's form, written from an export's record."""

import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from nbtrain.core.errors import counted
from nbtrain.core.files import read_json
from nbtrain.core.options import flag_of
from nbtrain.core.text import figure, size_text
from nbtrain.export.check import described, differs
from nbtrain.export.usage import Usage
from nbtrain.models.folders import READ_BY_VERSION_4

_LIBRARIES = {"transformers": "transformers", "adapter": "peft", "onnx": "onnx", "gguf": "gguf"}


def card_text(export: Path, name: str, record: Mapping[str, Any], usage: Usage, *, on_hub: bool) -> str:
    """`name` is the folder as the code is to call it, or the repository."""
    origin = record.get("origin") or {}
    sections = [
        f"---\n{yaml.safe_dump(_metadata(record, usage), sort_keys=False, allow_unicode=True)}---",
        f"# {_code(name)}",
        _summary(record, origin),
        "## Use it",
        f"This code needs {', '.join(map(_code, usage.packages))}. {_versions(export, record, usage)}",
        _block(snippet(name, usage, on_hub=on_hub), "python"),
        usage.notes,
        "## Check",
        *(("**Warning.** " if differs(result) else "") + described(result) for result in record["checks"]),
        *record["notes"],
        *_metrics(origin),
        *_training(origin),
    ]
    return "\n\n".join(section.strip() for section in sections if section) + "\n"


def overview_text(name: str, parts: Mapping[str, Mapping[str, Any]], card: str) -> str:
    """Return the card for an export that holds several models, each with a card of its own."""
    rows = [
        f"| [{part}]({part}/{card}) | {size_text(record['bytes'])} | {' '.join(map(described, record['checks']))} |"
        for part, record in parts.items()
    ]
    lines = [f"# {_code(name)}", "", "Each folder is a model, with its own card.", ""]
    return "\n".join([*lines, "| Model | Size | Check |", "|---|---|---|", *rows]) + "\n"


def snippet(name: str, usage: Usage, *, on_hub: bool) -> str:
    place = f"folder = {name!r}"
    if on_hub:
        place = f"import huggingface_hub\n\nfolder = huggingface_hub.snapshot_download({name!r})"
    return f"{place}\n\n{usage.code}\nprint(predict([{usage.example!r}]))"


def kind_of(record: Mapping[str, Any]) -> str:
    return ", ".join(filter(None, [record["format"], record.get("quantization") or record.get("dtype")]))


def _metadata(record: Mapping[str, Any], usage: Usage) -> dict[str, Any]:
    base = (record.get("origin") or {}).get("base") or {}
    fields = {key: value for key, value in base.items() if key.startswith("license")}
    fields |= {"base_model": base.get("on_hub") and base["name"], "library_name": _LIBRARIES.get(record["format"])}
    fields |= {"pipeline_tag": usage.task, "tags": ["nbtrain", *usage.tags]}
    return {key: value for key, value in fields.items() if value}


def _summary(record: Mapping[str, Any], origin: Mapping[str, Any]) -> str:
    text = (
        f"A model from nbtrain's `%{record['engine']}`, exported as {kind_of(record)} ({size_text(record['bytes'])})."
    )
    if not origin:
        return f"{text} It was converted from an export that does not say how it was trained."
    if origin["step"] is not None:
        text += f" Its run had not finished, and these are the weights of step {origin['step']:,}."
    if not (base := origin["base"]):
        return f"{text} It was trained from scratch, so it has no base model."
    revision = f" at revision {_code(base['revision'])}" if base.get("revision") else ""
    if licence := base.get("license_name") or base.get("license"):
        return f"{text} Its base is {_code(base['name'])}{revision}, whose licence is {_code(licence)}."
    return f"{text} Its base is {_code(base['name'])}{revision}, whose licence is not known. Look it up before sharing."


def _versions(export: Path, record: Mapping[str, Any], usage: Usage) -> str:
    installed = []
    for package in usage.packages:
        with suppress(metadata.PackageNotFoundError):
            installed.append(f"{package} {metadata.version(package)}")
    text = f"It was exported beside {', '.join(installed)}." if installed else ""
    if record["format"] != "transformers":
        return text
    if read_json(export / "config.json", {}).get("model_type") in READ_BY_VERSION_4:
        return f"{text} transformers 4.57 and 5 both read this family of models as it is exported here."
    return f"{text} Use transformers 5: version 4 is untried with this family, and may misread its settings in silence."


def _metrics(origin: Mapping[str, Any]) -> list[str]:
    metrics = origin.get("metrics") or {}
    ends = {f"{name}_{end}" for name in metrics for end in ("low", "high")}
    rows = [
        f"| {_code(name)} | {figure(value)} | {_interval(metrics, name)} |".replace("\n", " ")
        for name, value in metrics.items()
        if name not in ends and not name.endswith(("_rows", "_step"))
    ]
    if not rows:
        return ["## Metrics", "The run did not measure these weights."] if origin else []
    intro = f"{_measured_on(origin)} Those named `test_` are on test data."
    return ["## Metrics", intro, "\n".join(["| Metric | Value | 95% interval |", "|---|---|---|", *rows])]


def _measured_on(origin: Mapping[str, Any]) -> str:
    count = origin["sizes"].get("eval_rows")
    if origin.get("folds"):
        return (
            f"These come from {origin['folds']} other models, each scored on the fold that it left out. This model "
            "then trained on every row, so the check's metric is no estimate for new data unless it was given some."
        )
    if count == 0:
        return "Nothing was held out, so these are from training and say nothing of new data."
    where = f"its {counted(count, 'evaluation row')}" if count else "its evaluation rows"
    return f"The run measured these on {where}, which also chose the checkpoint."


def _interval(metrics: Mapping[str, float], name: str) -> str:
    return f"{figure(metrics[f'{name}_low'])} to {figure(metrics[f'{name}_high'])}" if f"{name}_low" in metrics else ""


def _training(origin: Mapping[str, Any]) -> list[str]:
    if not origin:
        return []
    rows = []
    for name, data in origin["data"].items():
        form = counted(data["files"], "file") if data["files"] else "a table in memory, saved as Parquet"
        digest = f"`{data['sha256']}`" if data["sha256"] else "not known"
        rows.append(
            f"| {'DATA' if name == 'data' else flag_of(name)} | {size_text(data['bytes'])} in {form} | {digest} |"
        )
    count, versions = origin["sizes"].get("train_rows"), origin["versions"]
    used = ", ".join(f"{name} {versions[name]}" for name in ("nbtrain", "python") if name in versions)
    text = f"It learned from {counted(count, 'row')}. " if count else ""
    text += f"This line trained it{f', with {used}' if used else ''}:"
    table = "\n".join(["| Data | Size | SHA-256 |", "|---|---|---|", *rows])
    several = "The hash of several files is that of their own hashes, in hexadecimal and in order."
    has_several = any(data["files"] > 1 for data in origin["data"].values())
    return ["## Training", text, _block(origin["line"], ""), table, several if has_several else ""]


def _code(text: str) -> str:
    """Markdown shows it as it is, whatever it holds."""
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{' '.join(text.splitlines())}`"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
