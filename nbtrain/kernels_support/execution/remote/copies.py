"""A run's copies on other machines: the record of them, getting back in touch, and removing them."""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, read_json, write_json
from nbtrain.kernels_support.execution import children
from nbtrain.kernels_support.execution.remote.connection import Connection
from nbtrain.kernels_support.execution.remote.downloads import OWN_LOG
from nbtrain.kernels_support.store import housekeeping, signatures
from nbtrain.kernels_support.store.folder import ACTIVE, REMOTE, RunFolder


@dataclass
class RemoteCopy:
    host: str = ""
    ticket: str = ""
    """It names one start there. A mirror whose ticket has gone leaves."""
    phase: str = "sending"
    """Then "starting" while it is unknown whether the machine has started it, and "started"."""
    extras: list[str] = field(default_factory=list)
    hub_models: list[str] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    """All that may hold some of the run."""

    @classmethod
    def of(cls, folder: RunFolder) -> "RemoteCopy":
        return cls(**read_json(folder.path / REMOTE, {}))

    @classmethod
    def update(cls, folder: RunFolder, **changes: Any) -> "RemoteCopy":
        write_json(folder.path / REMOTE, asdict(cls.of(folder)) | changes)
        return cls.of(folder)


def key_of(folder: RunFolder) -> str:
    """Return the name of the run's folder there, which holds nothing that the user typed."""
    return digest(folder.record()["created"])


def plan(folder: RunFolder, host: str, extras: Iterable[str], hub_models: list[str], linked: list[str]) -> None:
    """Leave for the mirror what only an engine knows, since that should start quickly."""
    (folder.path / ".remote").mkdir(exist_ok=True)
    write_json(folder.path / ".remote" / "linked.json", linked, indent=None)
    own = {"extras": sorted(set(extras)), "hub_models": hub_models}
    RemoteCopy.update(folder, host=host, ticket=secrets.token_hex(8), phase="sending", **own)


def reconnect(folder: RunFolder) -> bool:
    """Start a remote run's mirror if it has gone, as after a restart. Say whether that was needed."""
    if not folder.state().get("is_detached"):
        return False
    signatures.require_for_machine(folder, RemoteCopy.of(folder).host)
    with suppress(InputError):  # Someone else has just done it.
        children.start_supervisor(folder, folder.claim(seconds=0.2), log=OWN_LOG)
    return True


def is_out_of_reach(folder: RunFolder) -> bool:
    """Say whether the run is going on a machine that does not answer now."""
    if folder.state()["status"] not in ACTIVE or not (host := folder.record()["options"].get("on")):
        return False
    try:
        signatures.require_for_machine(folder, host)
        Connection(host).describe()
    except InputError:
        return True
    return False


def give_up(folder: RunFolder) -> str:
    """End the mirror of a run that cannot be reached, and return what the user should know."""
    host = RemoteCopy.update(folder, ticket="").host
    while folder.is_alive():
        time.sleep(0.05)
    folder.write_state("stopped")
    return f"{host} cannot be reached, so what it had not yet sent is left behind. If it is up, it may still train."


def remove_everywhere(folder: RunFolder) -> list[str]:
    """Delete a run here and on each machine that it was sent to. Return a sentence for each copy that is left."""
    housekeeping.require_only_ours(folder)
    if is_out_of_reach(folder):
        give_up(folder)
    name, key, left = folder.record()["name"], key_of(folder), []
    for host in RemoteCopy.of(folder).hosts if folder.state()["status"] not in ACTIVE else ():
        try:
            signatures.require_for_machine(folder, host)
            with Connection(host) as connection:
                connection.ask("remove", run=key)
        except InputError as error:
            left.append(f"{name} is removed here, but its copy on {host} is left in ~/.nbtrain/runs/{key}. {error}")
    housekeeping.remove(folder)
    return left


def stop_refusal(folder: RunFolder) -> InputError:
    host = folder.record()["options"]["on"]
    return InputError(
        f"{host} cannot be reached, so the run stops as soon as it can be. If that machine is gone for good, "
        "run.resume(on=None) goes on here from what has come home, and rm deletes the run."
    )
