"""gettext's PO files, as tables of messages and their translations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading


def read_records(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """Yield a row for each message, and one for its plural. A fuzzy translation is a guess, and counts as none."""
    try:
        import polib
    except ImportError:
        raise InputError(f"Reading {path} needs the polib package: pip install polib") from None
    with open_text(path, reading.hints.encoding, newline=None) as file:
        text = file.read()
    try:
        catalogue = polib.pofile(text + "\n")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a valid PO file: {error}. Mend it, or export it again.") from None
    source = (catalogue.metadata.get("X-Source-Language") or "en").lower()
    target = (catalogue.metadata.get("Language") or "target").lower()
    target = "target" if target == source else target
    reading.declared.roles |= {"src": source, "tgt": target}
    for entry in (entry for entry in catalogue if not entry.obsolete):
        forms = [entry.msgstr_plural[number] for number in sorted(entry.msgstr_plural)] or [entry.msgstr]
        if entry.fuzzy:
            reading.declared.note(f"{path.name}: entries that are marked as fuzzy count as having no translation.")
        pairs = [(entry.msgid, forms[0]), *[(entry.msgid_plural, forms[:2][-1])] * bool(entry.msgid_plural)]
        yield from ({source: text, target: None if entry.fuzzy else translation} for text, translation in pairs)
