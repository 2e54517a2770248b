"""A run's model as the export takes it, with what its card says of the run. That holds none of the user's data."""

import hashlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.core.text import say
from nbtrain.engines.registry import get_engine
from nbtrain.export.exporter import Exporter
from nbtrain.export.files import export_target
from nbtrain.export.pipeline import Destination, Part
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.store import fingerprints, models
from nbtrain.kernels_support.store.command_lines import line_of
from nbtrain.kernels_support.store.folder import RunFolder, located_options, resolved_options
from nbtrain.kernels_support.store.housekeeping import model_folders, require_unneeded
from nbtrain.kernels_support.store.models import FoundModel, stage_of
from nbtrain.models.bases import adapter_in, base_of
from nbtrain.models.folders import read_record
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.results import SIZES


def part_of_run(folder: RunFolder, model: ServedModel, variant: str | None) -> Part:
    model = model.here()
    if "prompted_as" in model.settings:
        raise InputError("The variant base is the model that this run started from, so there is nothing to export.")
    stage, names = stage_of(folder, variant)[0], [stage["name"] for stage in folder.record()["stages"]]
    stages = tuple(folder.stage(name) for name in reversed(names[: names.index(stage) + 1]))
    origin = origin_of(folder, FoundModel(Path(model.model), stage, model.step))
    sources = [path.resolve() for path in model_folders(folder).values()]
    return Part(model, exporter_of(model), origin, sources + _base_folders(model), stages)


def part_of_export(model: ServedModel) -> Part:
    return Part(model, exporter_of(model), read_record(Path(model.model)).get("origin"), _base_folders(model))


def exporter_of(model: ServedModel) -> Exporter:
    return get_engine(model.engine).exporter_of(model.here().model, model.settings)


def destination_at(path: str | os.PathLike[str], tell: Callable[[str], None] = say) -> Destination:
    """Name the export as code in the working folder would, with no more of this machine's paths."""
    target = export_target(path)
    name = os.path.relpath(target) if target.is_relative_to(Path.cwd()) else target.name
    return Destination(target, name, tell=tell, require_unneeded=require_unneeded)


def _base_folders(model: ServedModel) -> list[Path]:
    adapter = adapter_in(model.model)
    return [Path(base_of(adapter).name).resolve()] if adapter else []


def origin_of(folder: RunFolder, found: FoundModel) -> dict[str, Any]:
    record = folder.record()
    return {
        "run": record["name"],
        "line": line_of(folder, public=True),
        "base": _base(folder),
        "data": {name: data for name, given in record["inputs"].items() if (data := _data(folder, given))},
        "sizes": read_json(folder.stage(found.stage) / SIZES, {}),
        "step": found.step,
        "folds": record["options"].get("folds"),
        "metrics": {
            name: value
            for name, value in _metrics(folder, found).items()
            if isinstance(value, int | float) and math.isfinite(value)
        },
        "versions": record["versions"],
    }


def _metrics(folder: RunFolder, found: FoundModel) -> dict[str, Any]:
    """Return this model's own metrics, and never those of another stage or step."""
    if found.step is not None:
        best = Checkpoints(folder.stage(found.stage) / "checkpoints").best()
        return dict(best.state["metrics"] or {}) if best and best.step == found.step else {}
    stages = folder.record()["stages"]
    stage = next(stage for stage in stages if stage["name"] == found.stage)
    if len(stage["variants"]) > 1 and found.path.name != stage["variants"][0]:
        return {}
    is_last = stage is [one for one in stages if one["variants"] and one["answers"]][-1]
    results = [folder.result(name) for name in (found.stage, *["test"] * is_last)]
    metrics = {name: value for result in results if result for name, value in result["metrics"].items()}
    return get_engine(folder.record()["engine"]).model_metrics(folder.stage(found.stage), metrics, folder.metrics())


def _data(folder: RunFolder, described: dict[str, Any]) -> dict[str, Any] | None:
    if "snapshot" in described:
        size = (folder.path / described["snapshot"]).stat().st_size
        return {"bytes": size, "files": 0, "sha256": described["key"]}
    if "files" not in described:
        return None
    hashes = [fingerprints.known_hash(stamp, folder.cache) for stamp in described["files"]]
    joined = hashlib.sha256("".join(filter(None, hashes)).encode()).hexdigest()
    return {
        "bytes": sum(stamp["size"] for stamp in described["files"]),
        "files": len(hashes),
        "sha256": None if None in hashes else hashes[0] if len(hashes) == 1 else joined,
    }


def _base(folder: RunFolder) -> dict[str, Any] | None:
    """Return the pretrained model at the start of it all, through any earlier runs and exports."""
    record, options = folder.record(), resolved_options(folder) | located_options(folder)
    if "run" in (earlier := record["inputs"].get("model", {})):
        try:
            return _base(models.folder_of(earlier, folder.path.parent))
        except InputError:
            return {"name": options["model"], "on_hub": False}
    name = options.get("model") or options.get("encoder")
    if not isinstance(name, str) or options.get("from_scratch"):
        return None
    if Path(name).is_absolute():
        if "origin" in (exported := read_record(Path(name))):
            base: dict[str, Any] | None = exported["origin"]["base"]
            return base
        return {"name": Path(name).name, "on_hub": False, **_licence(Path(name) / "README.md")}
    name = name if "/" in name or options.get("model") else f"timm/{name}"
    revision = record["revisions"].get(name)
    return {"name": name, "on_hub": True, "revision": revision, **_licence(_hub_card(name, revision))}


def _hub_card(name: str, revision: str | None) -> Path | None:
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, "README.md", revision=revision), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(name, "README.md", revision=revision, etag_timeout=5))
    except Exception:  # The client's types differ between its versions, and the card says that it is not known.
        return None


def _licence(card: Path | None) -> dict[str, str]:
    """Read the licence from the YAML at the head of a model card."""
    if not card:
        return {}
    try:
        _, head, _ = card.read_text("utf-8-sig").split("---", 2)
        fields = yaml.safe_load(head)
        return {key: str(fields[key]) for key in ("license", "license_name", "license_link") if fields.get(key)}
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        return {}
