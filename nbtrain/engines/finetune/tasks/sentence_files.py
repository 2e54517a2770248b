"""The files by which sentence-transformers knows how a folder's model turns a text into one vector."""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtrain.core.files import read_json, write_json
from nbtrain.models.revisions import revision_of

if TYPE_CHECKING:
    from nbtrain.engines.finetune.tasks.embed import Embed

_MODES = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}
_MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
_SETTINGS, _LENGTH = "config_sentence_transformers.json", "sentence_bert_config.json"
# These were trained with prompts that only their cards name.
_E5 = re.compile(r"intfloat/(multilingual-)?e5-(small|base|large)(-v2)?")


@dataclasses.dataclass(frozen=True)
class SentenceModel:
    pooling: str | None
    normalises: bool
    query_prompt: str
    passage_prompt: str
    prompts: dict[str, str]
    max_length: int | None
    unsupported: list[str]
    """Its parts that nbtrain cannot run."""


def read(model: str) -> SentenceModel | None:
    """Return what a model declares, or None if it is no sentence encoder."""
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in _read(model, "modules.json") or ()}
    if "Pooling" not in modules:
        return None
    config, settings = _read(model, f"{modules['Pooling']}/config.json") or {}, _read(model, _SETTINGS) or {}
    mode = next((mode for mode, key in _MODES.items() if config.get(key) or config.get("pooling_mode") == mode), None)
    prompts = settings.get("prompts") or {}
    if not any(prompts.values()):
        prompts = {"query": "query: ", "passage": "passage: "} if _E5.fullmatch(model) else {}
    usual = prompts.get(settings.get("default_prompt_name"), "")
    query, passage = _prompt_for(prompts, "query"), _prompt_for(prompts, "document|passage|corpus")
    has_sides = bool(query) and passage is not None
    return SentenceModel(
        mode,
        "Normalize" in modules,
        query or usual,
        passage or ("" if has_sides else usual),
        prompts,
        (_read(model, _LENGTH) or {}).get("max_seq_length"),
        [f"{name} layer" for name in modules if name not in _MODULES.values()] + ["way of pooling"] * (not mode),
    )


def _prompt_for(prompts: dict[str, str], side: str) -> str | None:
    """Models also call them search_query or Retrieval-document. The plainest name that has a text wins."""
    names = sorted(
        (name for name in prompts if re.fullmatch(rf"(?i)((search|retrieval)[-_.])?({side})", name)), key=len
    )
    return next((prompts[name] for name in names if prompts[name]), "" if names else None)


def write(folder: Path, task: "Embed", width: int) -> None:
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(_MODULES.items())
    ]
    passage = task.prefix if task.passage_prefix is None else task.passage_prefix
    sides = {"query": task.prefix, "document": passage, "passage": passage}
    settings: dict[str, Any] = {"prompts": task.prompts | sides} if task.prompts or any(sides.values()) else {}
    settings |= {"default_prompt_name": "query"} if any(sides.values()) else {}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in {
        "modules.json": modules,
        _LENGTH: {"max_seq_length": task.max_length, "do_lower_case": False},
        _SETTINGS: {"similarity_fn_name": "cosine", **settings},
        "1_Pooling/config.json": {"word_embedding_dimension": width}
        | {key: mode == task.pooling for mode, key in _MODES.items()},
    }.items():
        write_json(folder / name, content)


def _read(model: str, name: str) -> Any:
    from transformers.utils import cached_file  # The kernel imports this module, and must import no framework.

    try:
        path = cached_file(model, name, revision=revision_of(model))
    except OSError:
        return None
    return read_json(Path(path)) if path else None
