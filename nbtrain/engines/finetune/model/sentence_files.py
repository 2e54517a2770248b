"""The files by which sentence-transformers knows how a folder's model turns token vectors into one."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from nbtrain.core.files import read_json, write_json
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.models.revisions import revision_of

_MODES = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}
_MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}


def pooling_of(model: str) -> tuple[str | None, list[str]]:
    """How a starting model pools, if it says, and what else it has that will be left out."""
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in _read(model, "modules.json") or ()}
    config = (_read(model, f"{modules['Pooling']}/config.json") if "Pooling" in modules else None) or {}
    mode = next((mode for mode, key in _MODES.items() if config.get(key) or config.get("pooling_mode") == mode), None)
    lost = [f"{name} layer" for name in modules if name not in _MODULES.values()]
    return mode, lost + (["way of pooling"] if config and not mode else [])


def write(folder: Path, spec: Spec, width: int) -> None:
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(_MODULES.items())
    ]
    prompt = {"prompts": {"default": spec.prefix}, "default_prompt_name": "default"} if spec.prefix else {}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": spec.max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"similarity_fn_name": "cosine", **prompt},
        "1_Pooling/config.json": {"word_embedding_dimension": width}
        | {key: mode == spec.pooling for mode, key in _MODES.items()},
    }.items():
        write_json(folder / name, content)


def _read(model: str, name: str) -> Any:
    try:
        path = cached_file(model, name, revision=revision_of(model))
    except OSError:
        return None
    return read_json(Path(path)) if path else None
