"""The values of --on, --hosts and --slurm."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.core.options import Duration, Integer, Names, OptionType

_SWITCHES = ("exclusive", "contiguous", "oversubscribe", "overcommit", "requeue", "no-requeue", "spread-job", "no-kill")
_HOST = r"\w[\w.@-]*"
_GPUS = re.compile(r"(?:[\w.+-]+:)?(\d+)")


class Host(OptionType):
    metavar = "HOST"

    def convert(self, value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(rf"{_HOST}|ssh://{_HOST}(:\d+)?", value, re.ASCII):
            raise ValueError(
                f"takes a name from ~/.ssh/config, user@host or ssh://user@host:port, not {value!r}. "
                "Put any other settings into that file."
            )
        return value


class Hosts(Names):
    """Names, or a file with one on each line."""

    def convert(self, value: Any) -> list[str]:
        hosts = []
        for name in [str(value)] if isinstance(value, os.PathLike) else super().convert(value):
            if Path(name).is_file():
                lines = [line.partition("#")[0].split() for line in Path(name).read_text("utf-8-sig").splitlines()]
                hosts += [re.sub(r":\d+$", "", words[0]) for words in lines if words]
            else:
                hosts.append(name.strip())
        if not hosts or (wrong := [host for host in hosts if not re.fullmatch(_HOST, host, re.ASCII)]):
            raise ValueError(
                f"takes host names, as in a,b, or a file of them. {wrong[0] if hosts else value} is neither."
            )
        return list(dict.fromkeys(hosts))


class SlurmSettings(OptionType):
    metavar = '"KEY=VALUE ..."'

    def convert(self, value: Any) -> dict[str, Any]:
        words = (word.partition("=") for word in str(value).split())
        pairs = (
            value.items() if isinstance(value, Mapping) else ((key, rest if has else True) for key, has, rest in words)
        )
        settings: dict[str, Any] = {}
        for key, given in pairs:
            name = str(key).removeprefix("--").replace("_", "-")
            name = {"cpus-per-task": "cpus", "gpus-per-node": "gpus"}.get(name, name)
            if isinstance(given, bool) and name in _SWITCHES:
                settings |= {name: True} if given else {}
                continue
            # These end up in a batch script.
            is_plain = re.fullmatch(r"[a-z][a-z-]*", name) and re.fullmatch(r"[\w.,:@/+=&|\[\]-]+", str(given))
            if not is_plain or given is True:
                wrong = key if given is True else f"{key}={given}"
                raise ValueError(f'takes sbatch settings, as in "partition=gpu gpus=4 time=2h", not {wrong}.')
            if name in ("nodes", "ntasks", "ntasks-per-node", "array"):
                raise ValueError(f"runs one task on one node, so leave out {name}. For several machines, use --hosts.")
            settings[name] = _setting(name, str(given))
        if not settings:
            raise ValueError('needs at least one setting, as in "time=2h".')
        return settings

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, Mapping)


def gpu_count(settings: Mapping[str, Any]) -> int:
    """Count the GPUs, in whichever of sbatch's ways they are asked for."""
    if asked := settings.get("gpus") or settings.get("gpus-per-task"):
        return sum(int(part.rpartition(":")[2]) for part in str(asked).split(","))
    resources = (
        part.removeprefix("gres/").removeprefix("gres:").split(":") for part in settings.get("gres", "").split(",")
    )
    return sum(int(parts[-1]) if parts[-1].isdigit() else 1 for parts in resources if parts[0] == "gpu")


def _setting(name: str, text: str) -> Any:
    if name in ("gpus", "gpus-per-task") and not all(map(_GPUS.fullmatch, text.split(","))):
        raise ValueError(f"takes {name} as a number, or with their type as in {name}=a100:2, not {text}.")
    if name == "cpus" or (name == "gpus" and text.isdigit()):
        return Integer(min=0).convert(text)
    return _minutes(text) if name == "time" else text


def _minutes(text: str) -> int:
    """Read the minutes from Slurm's own forms, in which a bare number is minutes, or from 2h and the like."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)):
        return -int(-Duration().convert(text) // 60)
    days, first, second, third = match.groups()
    if days or third:
        return 1440 * int(days or 0) + 60 * int(first) + int(second or 0) + bool(int(third or 0))
    return int(first) + bool(int(second or 0))
