"""Cut a tokenizer to the pieces that some texts use. Those texts split as before, and others into smaller pieces."""

import json
import string
import tempfile
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json

Priority = Callable[[str, str], float | None]
"""Of merging two pieces, the lowest first. None if they do not merge."""


def trimmed(tokenizer: Any, used: Collection[int], rows: int) -> tuple[Any, list[int]]:
    """Return the new tokenizer, and the old id of each of its ids. `rows` is the size of the model's table."""
    pieces = set(tokenizer.convert_ids_to_tokens(sorted(used))) | set(tokenizer.all_special_tokens)
    pieces |= {*"".join(pieces), *string.printable}  # So that a new word can at least be spelt.
    if getattr(tokenizer, "separate_vocabs", False):
        raise InputError("trim needs one vocabulary for both languages, and this model has two. Leave it out.")
    return _of_backend(tokenizer, pieces) if tokenizer.is_fast else _of_sentencepiece(tokenizer, pieces, rows)


def _with_their_parts(pieces: Iterable[str], priority: Priority) -> set[str]:
    """BPE reaches a piece only through those that it merges on the way."""
    found = set(pieces)
    for parts in map(list, list(found)):
        while merges := [
            (rank, at) for at, pair in enumerate(pairwise(parts)) if (rank := priority(*pair)) is not None
        ]:
            at = min(merges)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
            found.add(parts[at])
    return found


def _of_backend(tokenizer: Any, pieces: set[str]) -> tuple[Any, list[int]]:
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    model, old_id = whole["model"], tokenizer.get_vocab()
    if model["type"] == "BPE":
        ranks = {tuple(pair): rank for rank, pair in enumerate(model["merges"])}
        pieces = _with_their_parts(pieces, lambda *pair: ranks.get(pair))
    pieces |= {piece for piece in old_id if piece.startswith("<0x")} | {
        added["content"] for added in whole["added_tokens"]
    }
    new_id = {piece: new for new, piece in enumerate(sorted(pieces & old_id.keys(), key=old_id.__getitem__))}
    if model["type"] == "BPE":
        model["vocab"] = new_id
        model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= new_id.keys()]
    else:
        scores, unknown = dict(model["vocab"]), model["vocab"][model["unk_id"]][0]
        model["vocab"], model["unk_id"] = [[piece, scores.get(piece, 0.0)] for piece in new_id], new_id[unknown]
    for added in whole["added_tokens"]:
        added["id"] = new_id[added["content"]]
    for special in (whole["post_processor"] or {}).get("special_tokens", {}).values():
        special["ids"] = [new_id[piece] for piece in special["tokens"]]
    # A family's own class would put its special tokens back at their old ids.
    new = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(whole)),
        model_max_length=tokenizer.model_max_length,
        model_input_names=["input_ids", "attention_mask"],
        **{name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )
    return new, [old_id[piece] for piece in new_id]


def _of_sentencepiece(tokenizer: Any, pieces: set[str], rows: int) -> tuple[Any, list[int]]:
    """Trim the vocabulary of Marian or M2M-100, whose vocab.json gives the ids.

    M2M-100's languages follow the last of those.
    """
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = [*Path(scratch).glob("*.spm"), *Path(scratch).glob("*.model")]
        parse = sentencepiece_model_pb2.ModelProto.FromString  # type: ignore[attr-defined]
        models = [parse(path.read_bytes()) for path in files]
        for model in (model for model in models if model.trainer_spec.model_type == model.trainer_spec.BPE):
            ranks = {one.piece: -one.score for one in model.pieces}
            pieces = _with_their_parts(pieces, lambda first, second, ranks=ranks: ranks.get(first + second))  # type: ignore[misc]
        for path, model in zip(files, models, strict=True):
            kept = [one for one in model.pieces if one.piece in pieces or one.type != one.NORMAL]
            model.ClearField("pieces")
            model.pieces.extend(kept)
            path.write_bytes(model.SerializeToString())
        old_id = read_json(Path(scratch, "vocab.json"))
        # Marian's >>fra<< names a target language.
        names = sorted((name for name in old_id if name in pieces or name.startswith(">>")), key=old_id.get)
        ids = [*map(old_id.get, names), *range(len(old_id), rows)]
        write_json(Path(scratch, "vocab.json"), {name: new for new, name in enumerate(names)})
        settings, new_id = read_json(Path(scratch, "tokenizer_config.json")), {old: new for new, old in enumerate(ids)}
        added = settings.get("added_tokens_decoder", {})
        settings["added_tokens_decoder"] = {new_id[int(old)]: token for old, token in added.items()}
        write_json(Path(scratch, "tokenizer_config.json"), settings)
        Path(scratch, "added_tokens.json").unlink(missing_ok=True)
        return type(tokenizer).from_pretrained(scratch), ids
