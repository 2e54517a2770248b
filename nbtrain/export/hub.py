"""Upload an export to a model hub."""

import importlib.util
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import content_sample, write_json
from nbtrain.core.text import say
from nbtrain.export.pipeline import Checking, Destination, Part, export
from nbtrain.models.folders import CARDS, MANIFEST, RECORD

# What an earlier export in another format or in shards would leave behind, for a loader to take in place of ours.
_REPLACED = (
    *("model*.safetensors*", "config.json", "adapter_model.safetensors", "adapter_config.json"),
    *(
        "model.onnx*",
        "model.gguf",
        "Modelfile",
        "source/*",
        "base/*",
        "compact.safetensors",
        "model.bin",
        "table.parquet",
    ),
)
_TEXTS = (".md", ".jinja", "config.json", "Modelfile")


def push(
    part: Part,
    repo: str,
    checking: Checking,
    options: Mapping[str, Any],
    *,
    private: bool,
    token: str | None,
    message: str,
) -> str:
    """Upload the export, and return the repository's address."""
    part.choice(options)
    if importlib.util.find_spec("huggingface_hub") is None:
        raise InputError("push_to_hub needs huggingface_hub, which is not installed. Run: pip install huggingface_hub")
    if not isinstance(private, bool):
        raise InputError(f"private is True or False, not {private!r}.")
    import huggingface_hub

    api = huggingface_hub.HfApi(token=token)
    with _explained(repo):  # Before the export, which may take long.
        address = api.create_repo(repo, private=private, exist_ok=True)
        found = api.model_info(address.repo_id)
    if private and not found.private:
        raise InputError(
            f"{address.repo_id} exists and is public. Give private=False to upload there, or another name."
        )
    present = {file.rfilename for file in found.siblings or ()} - {".gitattributes"}
    if present - {CARDS[0]} and RECORD not in present:
        raise InputError(f"{address.repo_id} holds files that are not an export. Give a new or empty repository.")
    with tempfile.TemporaryDirectory(prefix="nbtrain-upload-") as scratch:
        folder = Path(scratch, "export")
        with _explained(repo):
            _fetch_texts(api, address.repo_id, found.sha, present, folder)
        export({"": part}, Destination(folder, address.repo_id, on_hub=True), checking, options)
        with _explained(repo):
            api.upload_folder(
                repo_id=address.repo_id,
                folder_path=folder,
                commit_message=message,
                delete_patterns=list(_REPLACED),
            )
    say(f"Uploaded to {address}, which is {'private' if found.private else 'public'}.")
    return str(address)


def _fetch_texts(api: Any, repo: str, revision: str, present: set[str], folder: Path) -> None:
    """Copy what a person may have written or edited there, so that the export treats it as it would on disk."""
    folder.mkdir()
    texts = [name for name in present if name == MANIFEST or name.endswith(_TEXTS)]
    for name in texts:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(api.hf_hub_download(repo, name, revision=revision, cache_dir=folder.parent), folder / name)
    if MANIFEST not in present:  # Then nothing tells whether its card is ours, and it is taken to be the user's.
        ours = {name: [content_sample(folder / name)] for name in texts if not name.endswith(".md")}
        write_json(folder / MANIFEST, ours)


@contextmanager
def _explained(repo: str) -> Iterator[Any]:
    try:
        yield
    except Exception as error:  # The client's types differ between its versions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        advice = (
            "Set HF_TOKEN to a token that may write there." if status in (401, 403) else "Check the name and network."
        )
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"{repo} could not be uploaded to. {advice}\n{reason}") from None
