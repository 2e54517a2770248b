"""Universal Dependencies' CoNLL-U, as tagged sentences."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading

_FIRST_WORD = re.compile(r"1(-\d+)?(\t[^\t]+){5}\t(\d+|_)(\t[^\t]+){3}")
_TAG_FIELDS = ("upos", "xpos", "deprel", "lemma")
_ENTITY_KEYS = ("NE", "NER", "ner", "name")


def is_conllu(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding, newline=None) as file:
        lines = [line.strip() for line in islice(iter(lambda: file.readline(5000), ""), 500)]
    words = [line for line in lines if line and not line.startswith("#")]
    return "" in lines and bool(words) and bool(_FIRST_WORD.fullmatch(words[0]))


def read_conllu(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """`tokens`, with `ner` if MISC holds entities and otherwise `upos`, and any other field that is asked for."""
    try:
        import conllu
        from conllu.exceptions import ParseException
    except ImportError:
        raise InputError(f"Reading {path} needs the conllu package: pip install conllu") from None
    count = 0
    with open_text(path, reading.hints.encoding, newline=None) as file:
        try:
            sentences = conllu.parse_incr(file)
            head = list(islice(sentences, 200))
            keys = {key for sentence in head for word in sentence for key in word.get("misc") or ()}
            entity_key = next((key for key in _ENTITY_KEYS if key in keys), None)
            label = "ner" if entity_key else "upos"
            asked = [name for name in _TAG_FIELDS if name == label or name in map(str.lower, reading.known_columns)]
            _declare(path, reading, head, label, asked)
            for sentence in chain(head, sentences):
                count += 1
                # The other lines are contractions, whose words follow, and words that were left unsaid.
                words = [word for word in sentence if isinstance(word["id"], int)]
                record = {"tokens": [word["form"] for word in words]}
                record |= {name: [word[name] or "_" for word in words] for name in asked}
                if entity_key:
                    record["ner"] = [(word["misc"] or {}).get(entity_key) or "O" for word in words]
                yield record
        except (ParseException, KeyError) as error:
            raise InputError(
                f"{path} is not valid CoNLL-U, at or after sentence {count + 1} ({error}). "
                "Each word needs ten fields, with tabs between them."
            ) from None


def _declare(path: Path, reading: Reading, head: list[Any], label: str, asked: list[str]) -> None:
    fields = (
        name for sentence in head for word in sentence for name, value in word.items() if value not in (None, "_")
    )
    comments = (f"metadata.{name}" for sentence in head for name in sentence.metadata)
    read = ("id", "form", *asked, *(["misc"] if label == "ner" else []))
    reading.declared.skipped |= {name: None for name in chain(fields, comments) if name not in read}
    reading.declared.roles |= {"task": "ner", "text": "tokens", "label": label}
    reading.declared.note(f"{path.name} is CoNLL-U. --label may be {label}, xpos or deprel.")
