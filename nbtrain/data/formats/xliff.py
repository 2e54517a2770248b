"""XLIFF 1 and 2, with a column for each language."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain.data.formats.reading import Reading
from nbtrain.data.formats.xml_units import elements, skip_others, text_of

_UNTRANSLATED = ("new", "needs-translation", "rejected", "initial")


def read_xliff(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """A unit that is marked as not translated has no target, since tools fill it with a copy of the source."""
    targets: set[str] = set()
    for unit in elements(path, "trans-unit", "segment"):
        inherited = {name: value for outer in [*unit.iterancestors()][::-1] for name, value in outer.items()}
        source = inherited.get("source-language", inherited.get("srcLang", "source")).lower()
        target = inherited.get("target-language", inherited.get("trgLang", "target")).lower()
        target = "target" if target == source else target
        targets.add(target)
        reading.declared.roles |= {"src": source, "tgt": target}
        if len(targets) > 1:  # Then the user must choose.
            del reading.declared.roles["tgt"]
        skip_others(unit, ("source", "target"), reading)
        translation = unit.find("{*}target")
        state = unit.get("state") if translation is None else translation.get("state", unit.get("state"))
        if state in _UNTRANSLATED or unit.get("translate", inherited.get("translate")) == "no":
            reading.declared.note(f"{path.name}: units that are marked as not translated count as having no target.")
            translation = None
        yield {source: text_of(unit.find("{*}source"), path, reading), target: text_of(translation, path, reading)}
