"""Know code that this user stored from code that came from elsewhere, as Jupyter does for notebooks.

A signature is a file in the user's own state folder, named by the hash of what was signed. Nothing that travels with a
run can forge one.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from nbtrain.core.files import state_folder

_CODE_IN_MODELS = ("*.pickle", "*.py")


def sign(contents: Iterable[bytes]) -> None:
    for content in contents:
        _signature(content).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _signature(content).touch()


def is_signed(content: bytes) -> bool:
    return _signature(content).exists()


def code_in(folder: Path) -> list[bytes]:
    """Return what loading the models under this folder could execute."""
    return [path.read_bytes() for pattern in _CODE_IN_MODELS for path in folder.rglob(pattern)]


def _signature(content: bytes) -> Path:
    return state_folder() / "signatures" / hashlib.sha256(content).hexdigest()
