"""The model hub: whether it can be reached, and the commit that a name stood for when a run first met it."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

HUB_ADVICE = "Check the spelling on huggingface.co and the network, or set HF_TOKEN for a private model."
_pinned: dict[str, str] = {}
_requested: dict[str, str] = {}
_recorders: list[Callable[[str, str], str]] = []


@cache
def use_the_cache_if_offline() -> None:
    """Otherwise each of a model's files is tried for half a minute before the cached one is used."""
    import huggingface_hub
    from huggingface_hub import constants

    for _ in range(0 if constants.HF_HUB_OFFLINE else 2):
        try:
            huggingface_hub.get_session().head(constants.ENDPOINT, timeout=8)
            return
        except Exception as error:  # The client's types differ between its versions.
            print(f"The model hub cannot be reached ({type(error).__name__}). Cached models still load.", flush=True)
    constants.HF_HUB_OFFLINE = True


def pin(known: Mapping[str, str], record: Callable[[str, str], str]) -> None:
    """Pin these commits for this whole process.

    `record` gets any other model with its commit, and returns the commit to use.
    """
    _pinned.update(known)
    _recorders[:] = [record]


def request(options: Any) -> None:
    """Take --model at its --revision in this process, from now on."""
    _requested.clear()
    if revision := getattr(options, "revision", None):
        _requested[options.model] = revision


def revision_of(name: str) -> str | None:
    """Return the commit to load, or None for a folder. Outside a run, only what was requested."""
    if name not in _pinned and _recorders and not Path(name).is_dir():
        import huggingface_hub

        use_the_cache_if_offline()
        try:
            commit = _commit_of(huggingface_hub.hf_hub_download(name, "config.json", revision=_requested.get(name)))
        except Exception:  # Loading it will fail too, and explain.
            commit = None
        if commit:
            _pinned[name] = _recorders[0](name, commit)
    return _pinned.get(name) or _requested.get(name)


def cached_revision(name: str) -> str | None:
    """Return the latest commit that this machine has heard of. It asks no server."""
    try:
        import huggingface_hub
    except ImportError:
        return None
    return _commit_of(huggingface_hub.try_to_load_from_cache(name, "config.json"))


def superseded(revisions: Mapping[str, str]) -> dict[str, str]:
    """Return the models for which a new run would get another commit, with that commit."""
    return {name: now for name, commit in revisions.items() if (now := cached_revision(name)) and now != commit}


def _commit_of(cached_file: Any) -> str | None:
    return Path(cached_file).parent.name if isinstance(cached_file, str) else None
