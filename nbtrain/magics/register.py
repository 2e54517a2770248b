"""Add the magics to an IPython shell, with completion of flags, their values, a frame's columns and runs."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd
from IPython.core import completer
from IPython.core.error import TryNext
from IPython.core.magic import needs_local_scope, no_var_expand

from nbtrain.core.flags import Word
from nbtrain.core.options import Switch
from nbtrain.data.columns import quoted
from nbtrain.engines.registry import engine_names
from nbtrain.kernels_support.execution import spare
from nbtrain.kernels_support.store import catalog
from nbtrain.magics import commands
from nbtrain.magics.commands import RUNS_ACTIONS, magic_options
from nbtrain.magics.line import split_line

_MAGIC = re.compile(r"\s*(?:[\w.]+\s*=\s*)?%%?(\w+)\s(.*)", re.DOTALL)
_MATCHER = "nbtrain"


def candidates(cell_so_far: str, namespace: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the word being typed, and what it could become. None of ours leaves the field to IPython."""
    match = _MAGIC.fullmatch(cell_so_far if cell_so_far.lstrip().startswith("%%") else cell_so_far.rpartition("\n")[2])
    if not match:
        return "", []
    *before, word = re.split(r"\s+", match[2].lstrip())
    return word, [choice for choice in _choices(match[1], before, word, namespace) if choice.startswith(word)]


def _choices(magic: str, before: list[str], word: str, namespace: Mapping[str, Any]) -> list[str]:
    if magic == "runs":
        return (
            [record["name"] for _, record in catalog.list_runs(catalog.runs_root())] if before else list(RUNS_ACTIONS)
        )
    if magic == "sweep":
        return (
            [*_choices(before[0], before[1:], word, namespace), *["--over"] * word.startswith("-")]
            if before
            else engine_names()
        )
    if magic not in engine_names():
        return []
    options = magic_options(magic)
    if word.startswith("-"):
        switches = [
            option for option in options.values() if isinstance(option.type, Switch) and option.default is not False
        ]
        return [
            *(option.flag for name, option in options.items() if name != "data"),
            *(f"--no-{option.flag[2:]}" for option in switches),
            "--help",
        ]
    option = options.get(before[-1].lstrip("-").replace("-", "_")) if before else options["data"]
    if option is None or (option.name == "data" and not word.startswith("sample")):
        return []
    if option.type.metavar.startswith("COLUMN") and isinstance(frame := namespace.get(before[0]), pd.DataFrame):
        return [quoted(str(column)) for column in frame.columns]
    return (
        []
        if option.type.metavar.startswith("DATA") and not word.startswith("sample")
        else list(option.type.suggestions())
    )


def register(shell: Any) -> None:
    def add(name: str, kind: str, doc: str, action: Callable[[list[Word], dict[str, Any]], Any]) -> None:
        def magic(line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
            namespace = shell.user_ns | (local_ns or {})
            return action(split_line(f"{line}\n{cell or ''}", namespace), namespace)

        magic.__doc__ = doc
        shell.register_magic_function(no_var_expand(needs_local_scope(magic)), kind, name)

    for engine in engine_names():
        doc = f"Train in the background and show it live. %{engine} --help lists the flags."
        add(engine, "line_cell", doc, partial(commands.train, engine, user_namespace=shell.user_ns))
    add("label", "line", commands.LABEL_HELP, partial(commands.label, user_namespace=shell.user_ns))
    add("runs", "line", commands.RUNS_HELP, commands.runs)
    add("sweep", "line_cell", commands.SWEEP_HELP, partial(commands.sweep, user_namespace=shell.user_ns))
    add("playground", "line", commands.PLAYGROUND_HELP, commands.playground)
    _add_matcher(shell) if hasattr(completer, "context_matcher") else _add_hook(shell)
    spare.start_early()


def _add_matcher(shell: Any) -> None:
    @completer.context_matcher(identifier=_MATCHER)
    def complete(context: Any) -> dict[str, Any]:
        lines_above = context.full_text.split("\n")[: context.cursor_line]
        found = _completions("\n".join([*lines_above, context.text_until_cursor]), context.token, shell)
        return {
            "completions": [completer.SimpleCompletion(choice, type="param") for choice in found],
            "suppress": bool(found),
        }

    matchers = shell.Completer.custom_matchers
    matchers[:] = [*(old for old in matchers if getattr(old, "matcher_identifier", None) != _MATCHER), complete]


def _add_hook(shell: Any) -> None:
    """Add the completer for IPython before 8.6, which Colab has. A hook sees only the line that is being typed."""

    def complete(_: Any, event: Any) -> list[str]:
        if found := _completions(event.text_until_cursor, event.symbol, shell):
            return found
        raise TryNext

    shell.set_hook("complete_command", complete, re_key=r".*%\w+\s")


def _completions(cell_so_far: str, token: str, shell: Any) -> list[str]:
    word, found = candidates(cell_so_far, shell.user_ns)
    # IPython replaces only its own idea of the word, which stops at characters such as a colon.
    return [choice[max(len(word) - len(token), 0) :] for choice in found]
