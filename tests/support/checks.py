"""Write a small input, and look at what `--check` makes of it."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from nbtrain.core import helper_process


@pytest.fixture(autouse=True)
def without_helper_process(monkeypatch):
    """Import this into a test module to spare each check the seconds that a new interpreter takes."""

    def call(function, *arguments, without=()):
        module, name = function.split(":")
        return getattr(import_module(module), name)(*arguments)

    monkeypatch.setattr(helper_process, "call", call)


def text_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def json_lines(rows, name="data.jsonl"):
    return text_file(name, "".join(json.dumps(row) + "\n" for row in rows))


def told(findings):
    """What was found in the data. Reading `warnings` would also load a tokenizer, for the memory plan."""
    return " ".join([*findings.notes, *vars(findings)["warnings"]])
