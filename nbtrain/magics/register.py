"""Add the magics and their completer to an IPython shell."""

from collections.abc import Callable
from functools import partial
from typing import Any

from IPython.core import completer
from IPython.core.error import TryNext
from IPython.core.magic import needs_local_scope, no_var_expand

from nbtrain.core.flags import Word
from nbtrain.engines.registry import engine_names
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

    for engine in engine_names():
        doc = f"Train in the background and show it live. %{engine} --help lists the flags."
        add(engine, "line_cell", doc, partial(commands.train, engine, user_namespace=shell.user_ns))
    add("runs", "line", commands.RUNS_HELP, commands.runs)
    add("sweep", "line_cell", commands.SWEEP_HELP, partial(commands.sweep, user_namespace=shell.user_ns))
    add("playground", "line", commands.PLAYGROUND_HELP, commands.playground)
    _add_matcher(shell) if hasattr(completer, "context_matcher") else _add_hook(shell)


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
    """For IPython before 8.6, which Colab has. A hook sees only the line that is being typed."""

    def complete(_: Any, event: Any) -> list[str]:
        if found := _completions(event.text_until_cursor, event.symbol, shell):
            return found
        raise TryNext

    shell.set_hook("complete_command", complete, re_key=r".*%\w+\s")


def _completions(cell_so_far: str, token: str, shell: Any) -> list[str]:
    word, found = candidates(cell_so_far, shell.user_ns)
    # IPython replaces only its own idea of the word, which stops at characters such as a colon.
    return [choice[max(len(word) - len(token), 0) :] for choice in found]
