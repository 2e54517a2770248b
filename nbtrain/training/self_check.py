"""Compare a fast way of computing a loss and its gradients with the plain way."""

from collections.abc import Iterable

import torch

Fingerprint = tuple[torch.Tensor, torch.Tensor]

_SAMPLE = 1024
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.1


class Mismatch(Exception):
    """Its message says why a fast path cannot be used."""


def fingerprint(loss: torch.Tensor, gradients: Iterable[torch.Tensor | None]) -> Fingerprint:
    """The loss and an even sample of each gradient, since a large model has no room for a second copy of them."""
    samples = [part.flatten()[:: part.numel() // _SAMPLE | 1].float() for part in gradients if part is not None]
    return loss.detach().float().clone(), torch.cat(samples)


def require_same(fast: Fingerprint, plain: Fingerprint, *, exact: bool) -> None:
    """`exact` says that both were computed in float32."""
    tolerance = _FLOAT32_TOLERANCE if exact else _HALF_TOLERANCE
    for name, ours, theirs in zip(("loss", "gradients"), fast, plain, strict=True):
        # With fp16, a loss scale that is still too large makes the same entries infinite on both sides.
        ours, theirs = (side.nan_to_num(0, 0, 0).cpu().double() for side in (ours, theirs))
        if ours.shape != theirs.shape or (ours - theirs).norm() > tolerance * theirs.norm():
            raise Mismatch(f"its {name} differed from the plain step's")
