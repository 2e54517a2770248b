"""The magics from a shell."""

import io
import json
import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nbtrain.api import functions, groups
from nbtrain.api.chat import chat
from nbtrain.api.functions import all_options
from nbtrain.api.run import Run
from nbtrain.cli import doctor, models
from nbtrain.core.errors import InputError, RunFailed, did_you_mean
from nbtrain.core.flags import Word, help_text, parse_flags, wants_help, with_config
from nbtrain.core.options import Function, Switch, flag_of
from nbtrain.core.text import say, without_escapes
from nbtrain.engines.registry import ENGINES, get_engine
from nbtrain.kernels_support.store.command_lines import config_of

_RUN_COMMANDS = {
    "wait": "Follow a run to its end, and print its metrics.",
    "logs": "Print the workers' output.",
    "config": "Print the YAML file that repeats the run, with its line.",
    "stop": "Save a checkpoint and end the run.",
    "resume": "Go on from the last checkpoint. Takes flags such as --batch-size and --wait.",
    "chat": "Chat with a run's model, NAME/variant or an exported folder.",
    "trust": "Let nbtrain execute the code that is stored with a run from elsewhere.",
    "rm": "Delete the run's folder.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and exit with 2 for a mistake in the input and 1 for a failed run."""
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that lacks a character must not end the command.
    code = 0
    try:
        _dispatch(
            command.replace("-", "_") if command.replace("-", "_") in ENGINES else command,
            [Word(word) for word in rest],
        )
    except BrokenPipeError:
        pass
    except (InputError, RunFailed) as error:
        code = 2 if isinstance(error, InputError) else 1
        with suppress(BrokenPipeError):
            print(f"nbtrain: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        is_training = command not in models.COMMANDS
        say("\nNo longer waiting. A run that had started goes on: see nbtrain runs." if is_training else "\nStopped.")
        code = 130
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:  # The reader has gone. Python would fail once more as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return code


def _dispatch(command: str, words: list[Word]) -> None:
    if command in ENGINES:
        _train(command, words)
    elif command in models.COMMANDS:
        models.run_command(command, words)
    elif command in ("--help", "-h", "help") or wants_help(words):
        print(_usage())
    elif command == "--version":
        print(version("nbtrain"))
    elif command == "doctor":
        host = parse_flags(words, on := {"on": all_options(get_engine("finetune"))["on"]}, positional="").get("on")
        doctor.examine_remote(on["on"].convert(host)) if host else doctor.examine()
    elif command == "clean":
        print(functions.clear_cache())
    elif command == "sweep":
        _sweep(words)
    elif command in ("runs", "compare"):
        table = functions.runs() if command == "runs" else groups.compare(*(word.value for word in words)).table
        print(
            without_escapes(table.reset_index().to_string(index=False)) if len(table) else "There are no runs here yet."
        )
    elif command in _RUN_COMMANDS:
        if not words or (len(words) > 1 and command != "resume"):
            raise InputError(f"Give one run's name: nbtrain {command} NAME. nbtrain runs lists them.")
        chat(words[0].value) if command == "chat" else _manage(command, words[0].value, words[1:])
    else:
        known = [*ENGINES, "runs", "sweep", "compare", "clean", "doctor", *models.COMMANDS, *_RUN_COMMANDS]
        raise InputError(f"There is no command {command}.{did_you_mean(command, known)}")


def _function_in(option: str, place: Any) -> Any:
    """Return the function that FILE.py:NAME stands for. Only a typed flag runs code, and never a --config file."""
    file, _, name = str(place).rpartition(":")
    if not file.endswith(".py") or not Path(file).is_file():
        raise InputError(f"In a shell, {flag_of(option)} takes a Python file and a function in it, as in mine.py:f.")
    defined = runpy.run_path(file)
    if name not in defined:
        raise InputError(f"{file} defines no {name}.{did_you_mean(name, defined)}")
    return defined[name]


def _train(name: str, words: list[Word]) -> None:
    engine = get_engine(name)
    if wants_help(words):
        print(help_text(f"nbtrain {name}", engine.summary, all_options(engine)))
        return
    typed = parse_flags(words, all_options(engine), positional="data")
    takes_function = [key for key in typed if isinstance(all_options(engine)[key].type, Function)]
    given = with_config(all_options(engine), typed | {key: _function_in(key, typed[key]) for key in takes_function})
    wait = Switch().convert(given.pop("wait", sys.stderr.isatty()))
    result = functions.start(name, given)
    if isinstance(result, Run):
        _follow(result, wait)
    else:
        print(result)


def _sweep(words: list[Word]) -> None:
    engine = groups.sweepable(words[0].value.replace("-", "_") if words else "")
    given = parse_flags(words[1:], all_options(get_engine(engine)) | {"over": groups.OVER}, positional="data")
    given.setdefault("wait", sys.stderr.isatty())
    group = groups.sweep(engine, over=groups.OVER.convert(given.pop("over", [])), **given)
    print(without_escapes(group.table.reset_index().to_string(index=False)))


def _manage(command: str, name: str, words: list[Word]) -> None:
    run = functions.open_run(name)
    if command == "wait":
        _follow(run, wait=True)
    elif command == "logs":
        print(without_escapes(run.logs()))
    elif command == "config":
        print(config_of(run._folder), end="")
    elif command == "stop":
        print(f"{run.name} is {run.stop().status}.")
    elif command == "trust":
        print(f"{run.trust().name} is trusted.")
    elif command == "resume":
        changes = parse_flags(words, all_options(run._engine), positional="")
        wait = changes.pop("wait", sys.stderr.isatty())
        _follow(run.resume(**changes), wait)
    else:
        functions.remove_runs(name)
        print(f"Removed {name}.")


def _follow(run: Run, wait: bool) -> None:
    if wait and run.wait().status == "done":
        say(f"{run.name} is done. {run.machine or ''}".strip())
        print(json.dumps(run._folder.metrics(), indent=2))
    else:
        print(f"{run.name} is {run.status}.")


def _usage() -> str:
    commands = {f"{name} DATA [flags]": get_engine(name).summary for name in ENGINES}
    commands["sweep ENGINE DATA [flags]"] = "Start a run for each setting of --over NAME=A,B."
    commands |= {f"{name} {arguments}": summary for name, (_, arguments, summary) in models.COMMANDS.items()}
    commands |= {"runs": "List the runs.", "compare A B ...": "Show how runs differ.", "clean": "Delete the caches."}
    commands["doctor [--on HOST]"] = "Try a machine's devices, and print what a bug report needs."
    commands |= {f"{name} NAME": summary for name, summary in _RUN_COMMANDS.items()}
    return "\n".join(["Usage: nbtrain COMMAND", "", *(f"  {name:32}{summary}" for name, summary in commands.items())])
