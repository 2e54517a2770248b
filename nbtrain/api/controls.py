"""Flags that say how to start a run, as opposed to what it trains."""

from dataclasses import dataclass
from typing import Any

from nbtrain.core.option_types import Switch, Text
from nbtrain.core.options import Option, declared, option
from nbtrain.engines.base import Engine


class RunName(Text):
    def convert(self, value: Any) -> str:
        name = super().convert(value).strip()
        if not name or len(name) > 100 or name[0] in ".-" or not name.isprintable() or "/" in name or "\\" in name:
            raise ValueError(
                f"{name!r} will not do. A name has up to 100 characters, no slashes, and no leading dot or dash."
            )
        return name


@dataclass(frozen=True, kw_only=True)
class ConfigFile:
    config: str | None = option(
        None, Text("FILE"), "Read flags from a YAML file. Those given beside it win.", group="Run"
    )


@dataclass(frozen=True, kw_only=True)
class Controls(ConfigFile):
    name: str | None = option(
        None, RunName("NAME"), "The run's name. An earlier run of that name gets a suffix.", group="Run"
    )
    wait: bool = option(False, Switch(), "Return only when the run has ended.", group="Run")
    fresh: bool = option(
        False, Switch(), "Train anew even if an earlier run had the same options and data.", group="Run"
    )
    check: bool = option(False, Switch(), "Train nothing, and return a report on the data.", group="Run")
    panel: bool = option(True, Switch(), "Show the live panel in a notebook.", group="Run")


def all_options(engine: Engine) -> dict[str, Option]:
    return declared(engine.options, Controls)
