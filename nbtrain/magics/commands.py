"""What each magic does with its words."""

import keyword
import os
from collections.abc import Mapping
from typing import Any

from nbtrain.api import functions, notebook
from nbtrain.api.controls import all_options
from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.flags import Word, help_text, parse_flags, wants_help
from nbtrain.core.kinds import Text
from nbtrain.core.options import Option
from nbtrain.core.text import say
from nbtrain.data.sources import Data, Named
from nbtrain.engines.registry import get_engine

RUNS_ACTIONS = ("show", "stop", "resume", "logs", "rm")
RUNS_HELP = """\
%runs              List the runs, newest first.
%runs show NAME    Show a run's panel with its whole history, and return the run.
%runs stop NAME    Also resume, logs and rm."""
PLAYGROUND_HELP = """\
%playground MODEL [--trust-remote-code]

Try a model without training it. MODEL is a run's name or variable, a hub id or a folder."""

_BIND = Option(
    "as", None, Text("VARIABLE"), "Bind the result to this variable, for the %% form.", "Run", (), False, False
)


def magic_options(engine: str) -> dict[str, Option]:
    return all_options(get_engine(engine)) | {"as": _BIND}


def train(engine: str, words: list[Word], namespace: Mapping[str, Any], user_namespace: dict[str, Any]) -> Any:
    options = magic_options(engine)
    if wants_help(words):
        print(help_text(f"%{engine}", get_engine(engine).summary, options))
        return None
    given = parse_flags(words, options, positional="data", resolve=lambda option, word: _value(option, word, namespace))
    target = given.pop("as", None)
    if target is not None and (not str(target).isidentifier() or keyword.iskeyword(target)):
        raise InputError(f"--as takes a variable's name, not {target!r}.")
    result = functions.start(engine, given)
    if target is None:
        return result
    user_namespace[target] = result
    return None


def _value(option: Option, word: Word, namespace: Mapping[str, Any]) -> Any:
    """A bare word that names a suitable variable stands for that variable."""
    if not word.bare or not word.value.isidentifier():
        return word.value
    name, is_file = word.value, isinstance(option.kind, Data) and option.kind.names_files(word.value)
    if name in namespace and option.kind.takes_variable(namespace[name]):
        if not isinstance(option.kind, Data):
            return namespace[name]
        if is_file:
            say(f"{name} is both a variable and a file. This uses the variable; ./{name} would be the file.")
        return Named(name, namespace[name])
    if isinstance(option.kind, Data) and not is_file:
        if name in namespace:
            raise InputError(
                f"{name} is a {type(namespace[name]).__name__}, not data. Give a DataFrame, a list or a path."
            )
        usable = [
            other
            for other, value in namespace.items()
            if not other.startswith("_") and option.kind.takes_variable(value)
        ]
        raise InputError(f"There is no variable or file called {name}.{did_you_mean(name, [*usable, *os.listdir()])}")  # noqa: PTH208
    return name


def runs(words: list[Word]) -> Any:
    if wants_help(words):
        print(RUNS_HELP)
        return None
    if not words:
        return functions.runs()
    action = str(words[0].value)
    if action not in RUNS_ACTIONS or len(words) != 2:
        raise InputError(
            f"%runs takes an action and a name.{did_you_mean(action, set(RUNS_ACTIONS) - {action})}\n{RUNS_HELP}"
        )
    name = str(getattr(words[1].value, "path", words[1].value))
    if action == "rm":
        functions.remove_run(name)
        return None
    run = functions.open_run(name)
    if action != "show":
        return getattr(run, action)()
    if notebook.is_present():
        notebook.show(run.panel())
    return run


def playground(words: list[Word], namespace: Mapping[str, Any]) -> Any:
    if wants_help(words):
        print(PLAYGROUND_HELP)
        return None
    trust = Word("--trust-remote-code")
    models = [word for word in words if not (word.bare and word.value.replace("_", "-") == trust.value)]
    if len(models) != 1 or models[0].is_flag:
        raise InputError(f"Give one model.\n{PLAYGROUND_HELP}")
    model = models[0].value
    if models[0].bare and isinstance(namespace.get(model), functions.Run):
        model = namespace[model]
    return functions.playground(model, trust_remote_code=len(words) > 1)
