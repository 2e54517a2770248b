"""An encoder, a decoder and a vocabulary: the model, and its folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from PIL import Image
from safetensors.torch import load_model, save_model
from torch.nn import functional
from transformers.generation import logits_process

from nbtrain.core import migrate
from nbtrain.core.errors import InputError
from nbtrain.core.files import link_file
from nbtrain.data.images import data_uri
from nbtrain.engines.caption.decoders import DECODERS
from nbtrain.engines.caption.lstm.encoder import Encoder, EncoderSpec
from nbtrain.engines.caption.options import VOCABULARY
from nbtrain.engines.caption.words import END, START, UNKNOWN, Vocabulary
from nbtrain.models.attention import attention_example
from nbtrain.models.folders import read_notes, write_notes
from nbtrain.models.generation import Decoding
from nbtrain.training.layout import IGNORED
from nbtrain.training.tokens import padded

_USUAL = {
    "min_new_tokens": 1,
    "length_penalty": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
}
_MOST = {"num_beams": 64, "max_new_tokens": 1000}
ENCODER, _DECODER, _OWN_CLASS = "encoder.safetensors", "decoder.safetensors", "decoder.pickle"


def caption_decoding(given: Mapping[str, Any], num_beams: int, max_new_tokens: int) -> Decoding:
    """Check a user's settings, and fill in all the others."""
    decoding = Decoding.checked(given, known=[*_MOST, *_USUAL])
    for name, most in _MOST.items():
        if decoding.get(name, 0) > most:
            raise InputError(f"{name} must be at most {most}.")
    return decoding.with_defaults(**_USUAL, num_beams=num_beams, max_new_tokens=max_new_tokens)


def _processors(decoding: Decoding) -> Any:
    wanted = [
        decoding.get("repetition_penalty") != 1
        and logits_process.RepetitionPenaltyLogitsProcessor(decoding.get("repetition_penalty")),
        decoding.get("no_repeat_ngram_size")
        and logits_process.NoRepeatNGramLogitsProcessor(decoding.get("no_repeat_ngram_size")),
    ]
    if decoding.get("do_sample"):
        wanted += [
            logits_process.TemperatureLogitsWarper(decoding.get("temperature")),
            decoding.get("top_k") and logits_process.TopKLogitsWarper(decoding.get("top_k")),
            decoding.get("top_p") < 1 and logits_process.TopPLogitsWarper(decoding.get("top_p")),
            decoding.get("min_p") and logits_process.MinPLogitsWarper(decoding.get("min_p")),
        ]
    return logits_process.LogitsProcessorList(filter(None, wanted))


def search(decoder: Any, features: torch.Tensor, decoding: Decoding) -> list[tuple[list[int], float]]:
    """Return each image's words, and their mean log-probability. If no beam ends, the best unfinished one stands in."""
    images, beams, device = (
        len(features),
        1 if decoding.get("do_sample") else decoding.get("num_beams"),
        features.device,
    )
    state = first_state = tuple(part.repeat_interleave(beams, 0) for part in decoder.start(features))
    words, processors = torch.full((images * beams, 1), START, device=device), _processors(decoding)
    totals = torch.full((images, beams), -torch.inf, device=device)
    totals[:, 0] = 0
    best: list[tuple[list[int], float]] = [([], -torch.inf)] * images
    best_merit = torch.full((images,), -torch.inf, device=device)
    endings, first_rows = (
        torch.zeros(images, dtype=torch.long, device=device),
        torch.arange(images, device=device) * beams,
    )

    def consider(chosen: torch.Tensor, rows: torch.Tensor, sums: torch.Tensor, length: int) -> None:
        merit = sums / length ** decoding.get("length_penalty")
        for image in (chosen & (merit > best_merit)).nonzero()[:, 0].tolist():
            best[image], best_merit[image] = (
                (words[rows[image], 1:].tolist(), float(sums[image]) / length),
                merit[image],
            )

    for length in range(1, decoding.get("max_new_tokens") + 1):
        logits, state = decoder.step(words[:, -1], state)[:2]
        log_p = logits.float().log_softmax(-1)
        log_p[:, [START, UNKNOWN, *[END] * (length <= decoding.get("min_new_tokens"))]] = -torch.inf
        log_p = processors(words, log_p)
        if decoding.get("do_sample"):
            drawn = (log_p - torch.empty_like(log_p).exponential_().log()).argmax(1, keepdim=True)
            log_p = torch.full_like(log_p, -torch.inf).scatter(1, drawn, log_p.gather(1, drawn))
        # Twice the beams, so that enough go on even if the best all end here.
        sums, picks = (totals.view(-1, 1) + log_p).view(images, -1).topk(2 * beams)
        parents, picked = first_rows[:, None] + picks // log_p.shape[1], picks % log_p.shape[1]
        for rank in range(beams):
            ends = (picked[:, rank] == END) & sums[:, rank].isfinite() & (endings < beams)
            consider(ends, parents[:, rank], sums[:, rank], length)
            endings += ends
        totals, going = sums.masked_fill(picked == END, -torch.inf).topk(beams)
        rows = parents.gather(1, going).flatten()
        stuck = (endings == 0) & totals[:, 0].isinf()  # A rule against repeats can forbid every word.
        consider(stuck, first_rows, torch.full_like(best_merit, -1e9), length)
        endings += stuck * beams
        words = torch.cat([words[rows], picked.gather(1, going).view(-1, 1)], dim=1)
        # What no step has replaced is the same for all of an image's beams, and may be large.
        state = tuple(part if any(part is first for first in first_state) else part[rows] for part in state)
        if (endings >= beams).all():
            break
    consider(endings == 0, first_rows, totals[:, 0], words.shape[1] - 1)
    return best


@dataclasses.dataclass(frozen=True)
class Spec:
    decoder: str
    """attention, lstm or own."""
    embed_size: int
    hidden_size: int
    num_beams: int
    max_words: int


class Captioner(torch.nn.Module):
    def __init__(
        self, encoder: Encoder, vocabulary: Vocabulary, spec: Spec, own_class: Any = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.encoder, self.vocabulary, self.spec = encoder, vocabulary, spec
        sizes = (encoder.width, len(vocabulary), spec.embed_size, spec.hidden_size)
        self.decoder: Any = (
            _own_decoder(own_class, sizes, encoder.grid) if own_class else DECODERS[spec.decoder](*sizes, dropout)
        )

    @classmethod
    def load(cls, folder: Path, trusted: bool, dropout: float = 0.0) -> "Captioner":
        if (notes := read_notes(folder, "caption")) is None:
            raise InputError(
                f"{folder} is not a captioner. Give run:NAME, or a folder made by a %caption run's export."
            )
        encoder, own_class = Encoder.load(folder / ENCODER, EncoderSpec(**notes.pop("encoder"))), None
        if notes["decoder"] == "own":
            if not trusted:
                raise InputError(
                    f"{folder} has its own decoder, whose code would run. If you trust it, add --trust-remote-code."
                )
            own_class = migrate.unpickle((folder / _OWN_CLASS).read_bytes())
        captioner = cls(encoder, Vocabulary.load(folder / VOCABULARY), Spec(**notes), own_class, dropout)
        load_model(captioner.decoder, folder / _DECODER)
        return captioner.eval()

    def save(self, folder: Path, frozen_encoder: Path | None = None) -> None:
        folder.mkdir(parents=True)
        link_file(frozen_encoder, folder / ENCODER) if frozen_encoder else self.encoder.save(folder / ENCODER)
        save_model(self.decoder, str(folder / _DECODER))
        if self.spec.decoder == "own":
            (folder / _OWN_CLASS).write_bytes(cloudpickle.dumps(type(self.decoder)))
        self.vocabulary.save(folder / VOCABULARY)
        write_notes(
            folder, "caption", dataclasses.asdict(self.spec) | {"encoder": dataclasses.asdict(self.encoder.spec)}
        )

    @property
    def pooled(self) -> bool:
        """Say whether the decoder needs only the mean of the grid."""
        return self.spec.decoder == "lstm"

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    def forward(self, batch: dict[str, Any], smoothing: float = 0.0, penalty: float = 0.0) -> torch.Tensor:
        """Return each caption's loss, summed over its words."""
        features = batch["features"].float() if "features" in batch else self.encoder(batch["pixels"])
        labels = batch["labels"]
        logits, attention = self.follow(features, labels)
        losses = functional.cross_entropy(
            logits.flatten(0, 1).float(), labels.flatten(), reduction="none", label_smoothing=smoothing
        )
        losses, real = losses.view_as(labels).sum(1), labels != IGNORED
        if attention is None or not penalty:
            return losses
        # The doubly stochastic term: over a whole caption, each place should be looked at about once.
        return losses + penalty * (1 - (attention * real[..., None]).sum(1)).square().mean(1) * real.sum(1)

    def follow(self, features: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the logits and the attention for each label, given the true words before it."""
        words = functional.pad(labels[:, :-1].clamp(min=END), (1, 0), value=START)
        if type(self.decoder).forward is not torch.nn.Module.forward:
            result = self.decoder(features, words)
            return result if isinstance(result, tuple) else (result, None)
        state, steps = self.decoder.start(features), []
        for column in words.unbind(1):
            steps.append(self.decoder.step(column, state))
            state = steps[-1][1]
        attention = torch.stack([step[2] for step in steps], 1) if len(steps[0]) > 2 else None
        return torch.stack([step[0] for step in steps], 1), attention

    def labels(self, captions: Sequence[Sequence[str]]) -> torch.Tensor:
        return torch.from_numpy(padded([[*self.vocabulary.ids(words), END] for words in captions], IGNORED))

    def decoding(self, **given: Any) -> Decoding:
        return caption_decoding(given, self.spec.num_beams, self.spec.max_words + 1)

    @torch.no_grad()
    def write(self, features: torch.Tensor, decoding: Decoding) -> list[tuple[list[str], float]]:
        found = search(self.decoder, features.to(self.device).float(), decoding)
        return [([self.vocabulary.words[number] for number in ids], log_p) for ids, log_p in found]

    @torch.no_grad()
    def looks(self, features: torch.Tensor, words: list[str], image: Image.Image, title: str) -> dict[str, Any] | None:
        """Return where one image's caption looked, if the decoder says."""
        _, attention = self.follow(features[None].to(self.device).float(), self.labels([words]).to(self.device))
        if attention is None or not words:
            return None
        weights = attention[None, :, :-1].float().cpu().numpy()
        return attention_example(
            title, words, None, weights, image=data_uri(self.encoder.crop(image), 224), grid=self.encoder.grid
        )


def _own_decoder(own_class: Any, sizes: tuple[int, int, int, int], grid: list[int]) -> Any:
    """Try it on two blank images, so that a mistake shows before the real ones are encoded."""
    places = grid[0] * grid[1]
    try:
        decoder = own_class(*sizes)
        with torch.no_grad():
            state = decoder.eval().start(torch.zeros(2, places, sizes[0]))
            logits, after, *attention = decoder.step(torch.full((2,), START), state)
        if not all(
            isinstance(given, tuple | list) and all(len(part) == 2 for part in given) for given in (state, after)
        ):
            raise ValueError("a state must be a tuple of tensors, each with a row for each image")
        for name, given, shape in [
            ("logits", logits, (2, sizes[1])),
            *(("attention", part, (2, places)) for part in attention),
        ]:
            if given.shape != shape:
                raise ValueError(f"for two images, step gave {name} of shape {tuple(given.shape)} and not {shape}")
    except Exception as error:
        raise InputError(
            f"--decoder {own_class.__name__} failed its trial: {error}. It needs __init__(feature_size, vocab_size, "
            "embed_size, hidden_size), start(features) -> state, and step(words, state) -> (logits, state)."
        ) from error
    return decoder
