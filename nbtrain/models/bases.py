"""Which model lies under an adapter, and where it is now. This needs no framework."""

import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import InputError
from nbtrain.core.files import link_file, link_folder, new_folder, read_json, write_json
from nbtrain.models.revisions import revision_of

ADAPTER = "adapter"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "*vocab*", "*.model", "*.spm", "tekken.json", "tokenizer_config.json")
RECORD = "base.json"
OWN_COPY = "base"
_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 4096


@dataclass(frozen=True)
class Base:
    name: str
    """A hub id or a folder."""
    revision: str | None = None
    quantize: str | None = None
    """4bit or 8bit, if the adapter was trained over the base quantised to that."""

    def record(self, adapter: Path) -> None:
        kept = {"name": self.name, "revision": self.revision, "quantize": self.quantize}
        if Path(self.name).is_absolute():
            kept |= {"relative": os.path.relpath(self.name, adapter), "weights": weights_sample(Path(self.name))}
        write_json(adapter / RECORD, kept)


def adapter_in(name: str) -> Path | None:
    """Return the adapter of a run's model, or a folder that peft wrote. None for a whole model."""
    folder = Path(name)
    if (folder / ADAPTER / ADAPTER_CONFIG).exists():
        return folder / ADAPTER
    is_whole = any(any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    return folder if (folder / ADAPTER_CONFIG).exists() and not is_whole else None


def base_of(adapter: Path) -> Base:
    peft = read_json(adapter / ADAPTER_CONFIG)
    kept = read_json(adapter / RECORD) or {"name": peft["base_model_name_or_path"], "revision": peft.get("revision")}
    if not (name := kept["name"]):
        raise InputError(f"{adapter / ADAPTER_CONFIG} names no base model. Fill in its base_model_name_or_path.")
    if Path(name).is_absolute() or "relative" in kept:
        return Base(str(_found(adapter, kept)), None, kept.get("quantize"))
    return Base(name, kept["revision"] or revision_of(name), kept.get("quantize"))


def _found(adapter: Path, kept: dict[str, str]) -> Path:
    """The base may have moved together with the adapter, which itself moves from a checkpoint to a stage's result."""
    name, relative = kept["name"], kept.get("relative", kept["name"])
    places = [adapter / OWN_COPY, Path(os.path.normpath(adapter / relative)), adapter / name]
    if "weights" in kept:
        places += [parent / relative.rpartition("../")[2] for parent in (*adapter.absolute().parents, Path.cwd())]
    for place in places:
        with suppress(OSError):
            if (place / "config.json").exists() and kept.get("weights") in (None, weights_sample(place)):
                return Path(os.path.abspath(place))  # noqa: PTH100
    raise InputError(
        f"This model is an adapter over {name}, and "
        + ("the weights there have changed since it was trained." if places[2].exists() else "that folder has gone.")
        + " Put the old model back there. A merged export, as run.export makes, needs no base."
    )


def link_model(model: Path, target: Path, *, within: Path) -> None:
    """Link a model so that it outlives the folder `within`, with its base if that is in there too."""
    with new_folder(target) as scratch:
        shutil.copytree(model, scratch, copy_function=link_file, dirs_exist_ok=True)
        if (adapter := adapter_in(str(model))) and Path(base := base_of(adapter).name).is_relative_to(within):
            link_folder(Path(base), scratch / ADAPTER / OWN_COPY)


def weights_sample(folder: Path) -> str:
    """Tell other weights from a copy of the same ones, by a few blocks from all over each file."""
    hasher = hashlib.sha256()
    for path in sorted(path for kind in ("safetensors", "bin") for path in folder.glob(f"*.{kind}") if path.is_file()):
        with path.open("rb") as file:
            for block in range(_SAMPLED_BLOCKS):
                hasher.update(os.pread(file.fileno(), _BLOCK_BYTES, path.stat().st_size * block // _SAMPLED_BLOCKS))
    return hasher.hexdigest()[:20]
