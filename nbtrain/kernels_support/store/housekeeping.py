"""What runs take on disk, and removing them."""

import os
from contextlib import suppress
from pathlib import Path

from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import remove_folder
from nbtrain.kernels_support.store import catalog
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder


def disk_use(folder: Path) -> int:
    """A file with several names, as a model and its checkpoint have, counts once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = Path(parent, name).lstat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def remove(folder: RunFolder) -> None:
    with catalog.changing(folder.path.parent):
        if folder.state()["status"] in ACTIVE:
            raise InputError(f"{folder.record()['name']} is still going. Stop it first.")
        remove_folder(folder.path)


def clear_cache(root: Path) -> int:
    """Returns the bytes freed."""
    with catalog.changing(root):
        if going := [
            record["name"] for folder, record in catalog.list_runs(root) if folder.state()["status"] in ACTIVE
        ]:
            raise InputError(f"The cache is in use by {listing(going)}. Wait for that, or stop it.")
        freed = disk_use(root / ".cache")
        remove_folder(root / ".cache")
        return freed
