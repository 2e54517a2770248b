"""What a tuned vision-language model's folder says beside its weights. The kernel reads this too."""

import dataclasses
from pathlib import Path

from nbtrain.models.folders import read_notes, write_notes
from nbtrain.training.options import RunReference

PRETRAINED = "pretrained"
"""The `decoder` of a run whose --model is a vision-language model."""


@dataclasses.dataclass(frozen=True)
class PretrainedSpec:
    prompt: str | None
    """None if each image has its own."""
    prompt_column: str | None
    num_beams: int
    max_new_tokens: int
    square: int | None
    """The side that images are squared to, for a processor that would give each shape another number of tokens."""

    @classmethod
    def load(cls, folder: Path) -> "PretrainedSpec | None":
        notes = read_notes(folder, "caption") or {}
        return cls(**notes) if notes.pop("decoder", None) == PRETRAINED else None

    def save(self, folder: Path) -> None:
        write_notes(folder, "caption", {"decoder": PRETRAINED, **dataclasses.asdict(self)})


def is_pretrained(model: str | None) -> bool:
    """Of --model: whether it is a vision-language model, and not a captioner with one of our own decoders."""
    if isinstance(model, RunReference):
        return model.options.get("decoder") == PRETRAINED
    return model is not None and (read_notes(Path(model), "caption") or {}).get("decoder", PRETRAINED) == PRETRAINED
