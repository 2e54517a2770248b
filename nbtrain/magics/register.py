"""Add the magics and their completer to an IPython shell."""

from collections.abc import Callable
from functools import partial
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher
from IPython.core.magic import needs_local_scope, no_var_expand

from nbtrain.core.flags import Word
from nbtrain.engines.registry import ENGINES
from nbtrain.magics import commands
from nbtrain.magics.completion import candidates
from nbtrain.magics.line import split_line

_MATCHER = "nbtrain"


def register(shell: Any) -> None:
    def add(name: str, kind: str, doc: str, action: Callable[[list[Word], dict[str, Any]], Any]) -> None:
        def magic(line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
            namespace = shell.user_ns | (local_ns or {})
            return action(split_line(f"{line}\n{cell or ''}", namespace), namespace)

        magic.__doc__ = doc
        shell.register_magic_function(no_var_expand(needs_local_scope(magic)), kind, name)

    for engine in ENGINES:
        doc = f"Train in the background and show it live. %{engine} --help lists the flags."
        add(engine, "line_cell", doc, partial(commands.train, engine, user_namespace=shell.user_ns))
    add("runs", "line", commands.RUNS_HELP, commands.runs)
    add("sweep", "line_cell", commands.SWEEP_HELP, partial(commands.sweep, user_namespace=shell.user_ns))
    add("playground", "line", commands.PLAYGROUND_HELP, commands.playground)

    @context_matcher(identifier=_MATCHER)
    def complete(context: Any) -> dict[str, Any]:
        lines_above = context.full_text.split("\n")[: context.cursor_line]
        word, found = candidates("\n".join([*lines_above, context.text_until_cursor]), shell.user_ns)
        # IPython replaces only its own idea of the word, which stops at characters such as a colon.
        kept = max(len(word) - len(context.token), 0)
        return {
            "completions": [SimpleCompletion(choice[kept:], type="param") for choice in found],
            "suppress": bool(found),
        }

    matchers = shell.Completer.custom_matchers
    matchers[:] = [*(old for old in matchers if getattr(old, "matcher_identifier", None) != _MATCHER), complete]
