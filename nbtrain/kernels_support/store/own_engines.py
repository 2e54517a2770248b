"""An engine from the user's own file travels with its runs, as their functions do."""

import tempfile
from functools import cache
from pathlib import Path

from nbtrain.engines.registry import ENGINES, add_engine, get_engine
from nbtrain.kernels_support.store import signatures
from nbtrain.kernels_support.store.folder import RunFolder

INPUT = "engine"
"""Its name among a run's inputs."""
_FILE = f"inputs/{INPUT}.pickle"


def stored_file(folder: RunFolder) -> Path | None:
    """Return the file of the engine that a run keeps, once it is known to be trusted."""
    if INPUT not in folder.record()["inputs"]:
        return None
    signatures.require_for_function(folder, folder.path / _FILE)
    return folder.path / _FILE


def load_engine(path: Path) -> None:
    """Register a stored engine. This runs the user's code."""
    from nbtrain.kernels_support.store import functions

    add_engine(functions.unpack(path)())


def engine_file(name: str, run: Path | None) -> Path | None:
    """Return the file from which a model server gets a user's engine: the run's own, or else the registered one."""
    if name in ENGINES:
        return None
    return stored_file(RunFolder(run)) if run else Path(_packed(type(get_engine(name))).name, Path(_FILE).name)


@cache
def _packed(kind: type) -> tempfile.TemporaryDirectory[str]:
    from nbtrain.kernels_support.store import functions

    folder = tempfile.TemporaryDirectory()
    for suffix, content in functions.pack(kind, "The engine").files.items():
        Path(folder.name, INPUT + suffix).write_bytes(content)
    return folder
