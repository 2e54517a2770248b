"""What each magic does with its words."""

import keyword
import os
from collections.abc import Callable, Mapping
from typing import Any

from nbtrain.api import functions, groups, notebook
from nbtrain.api.functions import all_options
from nbtrain.api.labelling import LabelOptions, start_labelling
from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.flags import Word, help_text, parse_flags, wants_help
from nbtrain.core.options import Option, Text, declared
from nbtrain.core.text import say
from nbtrain.data.sources import Data, Named
from nbtrain.engines.registry import get_engine

RUNS_ACTIONS = ("show", "compare", "stop", "resume", "logs", "trust", "rm", "clean")
RUNS_HELP = """\
%runs                   List the runs, newest first, with their disk use.
%runs show NAME         Show a run's panel with its whole history, and return the run.
%runs compare A B ...   Overlay their curves, and show the options that differ.
%runs stop NAME         Also resume, logs and trust.
%runs rm NAME ...       Delete runs.
%runs clean             Delete the caches that runs share."""
SWEEP_HELP = """\
%sweep ENGINE DATA [flags] --over NAME=A,B [--over ...]

Start a run for each setting, as in %sweep finetune reviews.csv --over lr=1e-5,3e-5. The flags are the engine's."""
LABEL_HELP = "Label the rows that teach a classifier most, as in %label tickets --classes bug,question."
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
    return _bound(lambda given: functions.start(engine, given), words, options, namespace, user_namespace)


def label(words: list[Word], namespace: Mapping[str, Any], user_namespace: dict[str, Any]) -> Any:
    options = declared(LabelOptions)
    if wants_help(words):
        print(help_text("%label", LABEL_HELP, options))
        return None
    return _bound(start_labelling, words, options, namespace, user_namespace)


def sweep(words: list[Word], namespace: Mapping[str, Any], user_namespace: dict[str, Any]) -> Any:
    if wants_help(words):
        print(SWEEP_HELP)
        return None
    engine = str(words[0].value).lstrip("%") if words else ""
    options = magic_options(groups.sweepable(engine)) | {"over": groups.OVER}

    def start(given: dict[str, Any]) -> Any:
        return groups.sweep(engine, over=groups.OVER.convert(given.pop("over", [])), **given)

    return _bound(start, words[1:], options, namespace, user_namespace)


def _bound(
    start: Callable[[dict[str, Any]], Any],
    words: list[Word],
    options: Mapping[str, Option],
    namespace: Mapping[str, Any],
    user_namespace: dict[str, Any],
) -> Any:
    given = parse_flags(words, options, positional="data", resolve=lambda option, word: _value(option, word, namespace))
    target = given.pop("as", None)
    if target is not None and (not str(target).isidentifier() or keyword.iskeyword(target)):
        raise InputError(f"--as takes a variable's name, not {target!r}.")
    result = start(given)
    if target is None:
        return result
    user_namespace[target] = result
    return None


def _value(option: Option, word: Word, namespace: Mapping[str, Any]) -> Any:
    """A bare word that names a suitable variable stands for that variable."""
    if not word.bare or not word.value.isidentifier():
        return word.value
    name, is_file = word.value, isinstance(option.type, Data) and option.type.names_files(word.value)
    if name in namespace and option.type.takes_variable(namespace[name]):
        if not isinstance(option.type, Data):
            return namespace[name]
        if is_file:
            say(f"{name} is both a variable and a file. This uses the variable; ./{name} would be the file.")
        return Named(name, namespace[name])
    if isinstance(option.type, Data) and not is_file:
        if name in namespace:
            raise InputError(
                f"{name} is a {type(namespace[name]).__name__}, not data. Give a DataFrame, a list or a path."
            )
        usable = [
            other
            for other, value in namespace.items()
            if not other.startswith("_") and option.type.takes_variable(value)
        ]
        raise InputError(f"There is no variable or file called {name}.{did_you_mean(name, [*usable, *os.listdir()])}")  # noqa: PTH208
    return name


def runs(words: list[Word], namespace: Mapping[str, Any]) -> Any:
    if wants_help(words):
        print(RUNS_HELP)
        return None
    if not words:
        if (cached := functions.cache_size()) != "0.0 kB":
            say(f"The shared caches take {cached}. %runs clean deletes them.")
        return functions.runs()
    action, count = str(words[0].value), len(words) - 1
    if action not in RUNS_ACTIONS or (count != (action != "clean") and not (count and action in ("rm", "compare"))):
        raise InputError(
            f"%runs takes an action and a name.{did_you_mean(action, set(RUNS_ACTIONS) - {action})}\n{RUNS_HELP}"
        )
    given = [
        namespace[word.value] if word.bare and isinstance(namespace.get(word.value), functions.Run) else word.value
        for word in words[1:]
    ]
    names = [str(getattr(value, "path", value)) for value in given]
    if action == "clean":
        return say(functions.clear_cache())
    if action == "rm":
        return functions.remove_runs(*names)
    if action == "compare":
        return groups.compare(*names)
    run = functions.open_run(names[0])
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
