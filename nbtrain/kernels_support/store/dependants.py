"""Which files outside its folder a run still needs, so that nothing of ours writes over them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.store import catalog, fingerprints
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.relocation import located_options
from nbtrain.models.bases import ADAPTER


def require_unneeded(paths: Sequence[Path]) -> None:
    """Refuse if any of the user's runs needs one of these files."""
    for root in {catalog.runs_root(), *catalog.known_roots()} if paths else ():
        for folder, record in catalog.list_runs(root):
            for needed in _needed(folder):
                if any(needed in (path, path.parent) for path in paths):
                    raise InputError(
                        f"This would overwrite {needed}, which the run {record['name']} in {root} needs. "
                        "Write somewhere else, or delete that run first."
                    )


def model_folders(folder: RunFolder) -> dict[str, Path]:
    """Return the folders of the user's that a run took models from, by the input's name."""
    options = located_options(folder)
    names = (name for name, described in folder.record()["inputs"].items() if "weights" in described)
    return {name: Path(_value(options, name)) for name in names}


def still_loads(folder: RunFolder, name: str) -> bool:
    """Return whether a run will load this input's model again, once its stages have checkpoints of their own."""
    record = folder.record()
    is_adapter = any(folder.path.glob(f"stages/*/**/models/*/{ADAPTER}"))
    return name.startswith("reward") or is_adapter or get_engine(record["engine"]).has_base(record["options"])


def _needed(folder: RunFolder) -> Iterator[Path]:
    with suppress(InputError, KeyError, OSError):  # It has just been deleted, or is another version's.
        for stamp in (stamp for given in folder.record()["inputs"].values() for stamp in given.get("files", ())):
            yield fingerprints.locate(stamp, folder.path.parent).resolve()
        for name, path in model_folders(folder).items():
            if folder.state()["status"] != "done" or still_loads(folder, name):
                yield path.resolve()


def _value(options: dict[str, Any], name: str) -> str:
    """The name of one of several models under one flag ends in its number."""
    option, _, part = name.partition(".")
    return str(options[option][int(part)] if part else options[option])
