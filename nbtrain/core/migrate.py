"""Upgrade stored work as it is read, so that no other code needs to know of an older format.

Nothing is rewritten on disk, since the folder may be read-only, or an older nbtrain may still be training in it. What
is then added to an old file is in today's form, so every step here leaves an upgraded value as it is.
"""

import io
import json
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core.files import content_sample, read_json

RUN_FORMAT = 2
NOTES_FORMAT = 2

# A stored function may hold what `load()` returns, a run, an opened model or a check's result.
_FORMER_MODULES = {
    "api.model": ["api.saved_model"],
    "data.findings": ["engines.findings"],
    "engines.caption.lstm.captioner": ["engines.caption.captioner", "engines.caption.model.captioner"],
    "engines.caption.lstm.encoder": ["engines.caption.encoder", "engines.caption.model.encoder"],
    "engines.caption.words": ["engines.caption.data.words"],
    "engines.nmt_compress.compress.codes": ["engines.nmt_compress.codes", "engines.nmt_compress.model.codes"],
    "engines.nmt_compress.compress.compact": ["engines.nmt_compress.compact", "engines.nmt_compress.model.compact"],
    "engines.rlhf.model": ["models.scalar_head"],
    "engines.widedeep.dense": ["engines.widedeep.model.dense"],
    "kernels_support.serving.model_client": ["kernels_support.hosts"],
    "kernels_support.store.folder": ["kernels_support.folder"],
    "models.lora": ["models.adapters"],
}
_MOVED_MODULES = {f"nbtrain.{old}": f"nbtrain.{new}" for new, former in _FORMER_MODULES.items() for old in former}
_RENAMED_CLASSES = {("nbtrain.kernels_support.hosts", "HostedModel"): "ServedModel"}
_EDITABLE_BYTES = 1 << 20


def run_record(record: dict[str, Any], root: Path) -> dict[str, Any]:
    """Return the content of a run.json in today's format. `root` is the folder that the run lies in now."""
    if record["format"] == RUN_FORMAT:
        return record
    origin, inputs = record.get("origin") or {}, record.get("inputs", {})
    was_in_project = root.name == "nbtrain_runs" and "folder" in origin
    added = {
        "root": str(Path(origin["folder"], root.name) if was_in_project else root),
        "given": None,
        "headline": None,
        "takes_turns": False,
        "changed": {},
        "revisions": {},
        "versions": {},
        # These flags did not identify a run, so it must go on answering to the line that has none of them.
        "began_with": {"precision": "auto", "compile": "auto", "ranks": 1, "deepspeed": None},
    }
    upgraded = {
        "format": RUN_FORMAT,
        "origin": origin,
        "inputs": inputs,
        "options": _options(record["engine"], dict(record["options"]), inputs),
    }
    return added | record | upgraded


def _options(engine: str, options: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    if engine == "finetune" and options.get("stratify") is None:
        is_split_at_random = not ("eval" in inputs or options.get("group") or options.get("split_by"))
        options["stratify"] = options.get("task") == "classify" and is_split_at_random
    if engine == "rlhf" and not {"ppo", "grpo"} & set(options.get("stages") or ()):
        options |= {"max_new_tokens": None, "kl_coef": None}  # Every run stored PPO's defaults.
    return options


def model_notes(engine: str, notes: dict[str, Any], format: int) -> dict[str, Any]:
    """Return the content of an nbtrain.json in today's format."""
    if format == NOTES_FORMAT:
        return notes
    if engine == "rlhf":
        # Such a model learned an end token after every earlier reply, whatever its template, and is prompted so.
        return {"end_ids": [], "ends_every_reply": True} | notes
    if engine == "widedeep":
        notes = {"targets": [{"label": notes["label"], "classes": notes["classes"]}]} | notes
    dropped = {"widedeep": "adapts", "nmt_compress": "example"}.get(engine)
    return {name: value for name, value in notes.items() if name != dropped}


def checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    return {"best" if name == "standing" else name: value for name, value in state.items()}


def tally(columns: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's predictions as its tally, or nothing if they are from before they held enough for that."""
    engine = read_json(checkpoint / "models" / "model" / "nbtrain.json", {}).get("engine")
    lacks_tokens = (checkpoint / "models" / "sft").exists() and "tokens" not in columns
    return {} if engine == "finetune" or lacks_tokens else columns


def decision(made: dict[str, Any], line: int, run: Path, row_keys: Callable[[Path], Sequence[Any]]) -> dict[str, Any]:
    """Give a Review decision that has only a position its row, and a time that keeps it in its order."""
    if "row" in made:
        return made
    began = read_json(run / "run.json")["created"]
    return made | {"row": row_keys(run)[made["position"]], "time": began + line / 1e4}


def export_manifest(path: Path) -> dict[str, list[str]]:
    """Return the digests of what an export wrote. The first manifests listed names alone, and were written last."""
    text = path.read_text("utf-8")
    if text.startswith("{"):
        return dict(json.loads(text))

    def digests(file: Path) -> list[str]:
        if not file.is_file():
            return []
        is_edited = file.stat().st_mtime_ns > path.stat().st_mtime_ns and file.stat().st_size <= _EDITABLE_BYTES
        return [] if is_edited else [content_sample(file)]

    return {name: digests(path.parent / name) for name in text.splitlines()}


def unpickle(content: bytes) -> Any:
    """Load a stored pickle, which may name classes of nbtrain's that have moved since."""
    return _Unpickler(io.BytesIO(content)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module, module), _RENAMED_CLASSES.get((module, name), name))
