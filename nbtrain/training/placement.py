"""The values of --hosts and --slurm."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.core.option_types import Duration, Integer, Names, OptionType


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
        if not hosts or (wrong := [host for host in hosts if not re.fullmatch(r"\w[\w.@-]*", host, re.ASCII)]):
            raise ValueError(
                f"takes host names, as in a,b, or a file of them. {wrong[0] if hosts else value} is neither."
            )
        return list(dict.fromkeys(hosts))


class SlurmSettings(OptionType):
    metavar = '"KEY=VALUE ..."'

    def convert(self, value: Any) -> dict[str, Any]:
        pairs = (
            value.items() if isinstance(value, Mapping) else (word.partition("=")[::2] for word in str(value).split())
        )
        settings: dict[str, Any] = {}
        for name, given in pairs:
            # These end up in a batch script.
            if not re.fullmatch(r"[a-z][a-z_-]*", name) or not re.fullmatch(r"[\w.,:@/+=&|\[\]-]+", str(given)):
                raise ValueError(f'takes sbatch settings, as in "partition=gpu gpus=4 time=2h", not {name}={given}.')
            name = {"cpus-per-task": "cpus", "gpus-per-node": "gpus"}.get(
                name.replace("_", "-"), name.replace("_", "-")
            )
            if name in ("nodes", "ntasks", "ntasks-per-node", "array"):
                raise ValueError(f"runs one task on one node, so leave out {name}. For several machines, use --hosts.")
            settings[name] = (
                _minutes(str(given))
                if name == "time"
                else Integer(min=0).convert(given)
                if name in ("gpus", "cpus")
                else str(given)
            )
        if not settings:
            raise ValueError('needs at least one setting, as in "time=2h".')
        return settings

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, Mapping)


def _minutes(text: str) -> int:
    """From Slurm's own forms, in which a bare number is minutes, or from 2h and the like."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)):
        return -int(-Duration().convert(text) // 60)
    days, first, second, third = match.groups()
    if days or third:
        return 1440 * int(days or 0) + 60 * int(first) + int(second or 0) + bool(int(third or 0))
    return int(first) + bool(int(second or 0))
