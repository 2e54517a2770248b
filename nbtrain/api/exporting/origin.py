"""What a model card says about the run behind an export. It holds no rows of data, and no paths of this machine."""

import hashlib
import math
from pathlib import Path
from typing import Any

import yaml

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.store import earlier_runs, fingerprints
from nbtrain.kernels_support.store.command_lines import line_of
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.models import FoundModel
from nbtrain.kernels_support.store.relocation import located_options, resolved_options
from nbtrain.models.exports.record import read_record
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.results import SIZES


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
    """This model's own, and never those of another stage or step."""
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
    """The pretrained model at the start of it all, through any earlier runs and exports."""
    record, options = folder.record(), resolved_options(folder) | located_options(folder)
    if "run" in (earlier := record["inputs"].get("model", {})):
        try:
            return _base(earlier_runs.folder_of(earlier, folder.path.parent))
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
    """From the YAML at the head of a model card."""
    if not card:
        return {}
    try:
        _, head, _ = card.read_text("utf-8-sig").split("---", 2)
        fields = yaml.safe_load(head)
        return {key: str(fields[key]) for key in ("license", "license_name", "license_link") if fields.get(key)}
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        return {}
