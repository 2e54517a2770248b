"""Choose the GPU for a model server. Training has first call on every GPU, and idle servers give way to a new one."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from nbtrain.core.errors import InputError
from nbtrain.kernels_support.execution import gpus

TRAINING = "The CPU answers, since a run is training on the GPU. The model moves there once that is free."
NO_ROOM = "The CPU answers, since the GPU has too little free memory for this."

EndIdle = Callable[[list[str]], bool]
"""Ends this process's idle servers on these GPUs, and returns whether there were any."""


@dataclass(frozen=True)
class Place:
    lease: gpus.Lease | None = None
    why_on_cpu: str | None = None
    """Given only if the machine has a GPU that the model might have used."""


def allowed_gpus(device: str) -> list[str]:
    """Return the GPUs from which a run with this --device is served."""
    try:
        return gpus.candidates(device)
    except InputError:  # It was trained on another machine.
        return gpus.visible_gpus()


def find_place(allowed: list[str], end_idle: EndIdle, too_little: int = 0) -> Place:
    """Take a share of the emptiest GPU. `too_little` is a number of free bytes that the model did not fit in."""
    if not allowed:
        return Place()
    if not (untrained := [gpu for gpu in allowed if not gpus.is_wanted(gpu) and _can_take(gpu, shared=True)]):
        return Place(why_on_cpu=TRAINING)
    if too_little and (gpus.most_bytes(untrained, free=True) or 0) < 1.1 * too_little:
        return Place(why_on_cpu=NO_ROOM)
    if not (roomy := gpus.with_room(untrained)) and make_room(untrained, end_idle):
        roomy = gpus.with_room(untrained)
    lease = gpus.Lease.take(roomy, 1, shared=True)
    return Place(lease) if lease else Place(why_on_cpu=TRAINING if roomy else NO_ROOM)


def make_room(crowded: list[str], end_idle: EndIdle) -> bool:
    """End the idle servers on these GPUs, those of other kernels too. Return whether there were any."""
    if end_idle(crowded):
        return True
    if shared := [gpu for gpu in crowded if _can_take(gpu, shared=True) and not _can_take(gpu, shared=False)]:
        gpus.ask_for(shared)
        time.sleep(gpus.WANTED_SECONDS)
    return any(_can_take(gpu, shared=False) for gpu in shared)


def _can_take(gpu: str, *, shared: bool) -> bool:
    if lease := gpus.Lease.take([gpu], 1, shared=shared):
        lease.release()
    return bool(lease)
