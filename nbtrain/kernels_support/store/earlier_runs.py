"""What `--model run:NAME` stands for: which model of which run, as that run stood at launch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.kernels_support.store.models import FoundModel, final_stage, find_model


def describe(earlier: RunFolder, variant: str) -> dict[str, Any]:
    """A run that is going stands for its result, and one that has stopped for the best that it had."""
    record, status = earlier.record(), earlier.state()["status"]
    stage, step = final_stage(earlier, variant or None), None
    if status not in (*ACTIVE, "done"):
        if (found := find_model(earlier, variant or None)) is None:
            raise InputError(f"The run {record['name']} {status} before it saved a model. Resume it first.")
        stage, step = found.stage, found.step
    key = [record["created"], record["stages"][-1]["key"], variant, step]
    return {"run": str(earlier.path), "variant": variant or None, "key": key, "version": stage}


def unfinished_note(described: Mapping[str, Any]) -> str | None:
    earlier, step = RunFolder(Path(described["run"])), described["key"][-1]
    if step is None and described["version"] == final_stage(earlier, described["variant"]):
        return None
    model = "model" if step is None else f"checkpoint from step {step:,}"
    return f"{earlier.record()['name']} did not finish, so this uses its {described['version']} stage's {model}."


def folder_of(described: Mapping[str, Any], root: Path) -> RunFolder:
    """Both runs may have moved together."""
    beside = RunFolder(root / Path(described["run"]).name)
    return beside if beside.exists() else RunFolder(Path(described["run"]))


def promised_model(earlier: RunFolder, described: Mapping[str, Any]) -> FoundModel:
    """The model that `describe` meant, and never another in its place."""
    name, step = earlier.record()["name"], described["key"][-1]
    found = find_model(earlier, described["variant"])
    stage = described.get("version") or (found.stage if found and step else final_stage(earlier, described["variant"]))
    if found and (found.stage, found.step) == (stage, step):
        return found
    if step is None and not earlier.result(stage):
        raise InputError(
            f"This run starts from {name}, which {earlier.state()['status']} before it finished. Resume that run, then "
            "this one. To start from its checkpoint instead, run this one's line again."
        )
    raise InputError(f"{name} has trained on since this run was launched from it. Run this one's line again.")
