"""A remote run's model. It answers there while the machine can be reached, and otherwise from the copy here."""

import pickle
import threading
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.core.text import say, without_escapes
from nbtrain.data.images import is_image_name
from nbtrain.data.sources import Source
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.execution.remote import uploads
from nbtrain.kernels_support.execution.remote.connection import Connection, Refused, Unreachable
from nbtrain.kernels_support.execution.remote.copies import RemoteCopy, key_of
from nbtrain.kernels_support.serving.model_client import ModelGone, ServedModel, result_of
from nbtrain.kernels_support.serving.plain_values import decoded
from nbtrain.kernels_support.store import signatures
from nbtrain.kernels_support.store.folder import RunFolder

# These write files here, or give objects that only a pickle could carry.
_ONLY_HERE = ("export", "function", "unload", "evaluation", "scored_rows")
_READING = ("encoding", "sep", "header")
_RETRY_SECONDS = 120.0
_FAILURES: dict[str, type[Exception]] = {"gone": ModelGone, "input": InputError, "failed": RunFailed}


class _Link:
    """The one connection through which a run's models are asked, a call at a time."""

    def __init__(self, folder: RunFolder, copy: RemoteCopy) -> None:
        self._folder, self.copy, self.key = folder, copy, key_of(folder)
        self.turn = threading.RLock()
        self._connection: Connection | None = None
        self._failed = 0.0
        self.note: str | None = None
        self.has_said: str | None = None

    @property
    def has_just_failed(self) -> bool:
        return bool(self._failed) and time.monotonic() - self._failed < _RETRY_SECONDS

    def find(self, variant: str | None, live: bool, cancelled: Callable[[], bool]) -> dict[str, Any]:
        """A connection that has lain idle may have gone with the laptop's sleep, so a new one gets a try."""
        for is_new in (self._connection is None, True):
            try:
                self._connection = self._connection or self._connect()
                found = result_of(self.exchange("find", b"", cancelled, run=self.key, variant=variant, live=live))
            except (Unreachable, Refused):
                if is_new:
                    self._failed = time.monotonic()
                    raise
            else:
                break
        self._failed = 0.0
        return dict(found)

    def upload(self, paths: list[Path]) -> None:
        assert self._connection
        try:
            self._connection.upload(self.key, "asked", uploads.hashed(paths, self._folder.cache))
        except BaseException:
            self.close()
            raise

    def exchange(
        self, action: str, content: bytes, cancelled: Callable[[], bool], **arguments: Any
    ) -> Generator[Any, None, Any]:
        """Yield an action's parts and return its result. Whatever cuts that short closes the connection."""
        connection, is_cancelled = self._connection, False
        assert connection

        def cancel_if_wanted() -> None:
            nonlocal is_cancelled
            if not is_cancelled and cancelled():
                is_cancelled = True
                connection.tell("cancel")

        try:
            connection.tell(action, content, **arguments)
            connection.wire.tick = cancel_if_wanted
            while "part" in (message := connection.answer()[0]):
                yield decoded(message["part"])
        except BaseException:
            self.close()
            raise
        connection.wire.tick = lambda: None
        if failure := message["result"].get("failure"):
            raise _FAILURES[failure](without_escapes(str(message["result"]["text"])))
        return message["result"]

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> Connection:
        signatures.require_for_machine(self._folder, self.copy.host)
        connection = Connection(self.copy.host).__enter__()
        try:
            if connection.ask("ticket", run=self.key) != self.copy.ticket:
                raise Refused(f"{self.copy.host} no longer has this run.")
            secrets = uploads.hub_secrets(self._folder, self.copy.hub_models)
            connection.ask("become_server", run=self.key, secrets=secrets)
        except BaseException:
            connection.close()
            raise
        return connection


_links: dict[Path, _Link] = {}
_linking = threading.Lock()


def _link_to(folder: RunFolder) -> _Link:
    copy = RemoteCopy.of(folder)
    with _linking:
        if folder.path not in _links or _links[folder.path].copy.ticket != copy.ticket:
            end_link(folder)
            _links[folder.path] = _Link(folder, copy)
        return _links[folder.path]


def end_link(folder: RunFolder) -> None:
    if link := _links.pop(folder.path, None):
        link.close()


def answers_remotely(folder: RunFolder) -> bool:
    """A cluster's login node is no place to run a model."""
    options = folder.record()["options"]
    return bool(options.get("on")) and not options.get("slurm") and RemoteCopy.of(folder).phase == "started"


def step_there(folder: RunFolder, variant: str | None, cancelled: Callable[[], bool]) -> int | None:
    """Return the step of the weights with which a run that is training answers now."""
    with (link := _link_to(folder)).turn:
        step = link.find(variant, True, cancelled)["step"]
    return None if step is None else int(step)


@dataclass(frozen=True)
class RemoteModel(ServedModel):
    """Its `model` is the copy here, and is empty while there is none."""

    variant: str | None = field(default=None, kw_only=True)

    @property
    def why_on_cpu(self) -> str | None:
        assert self.run
        return _link_to(RunFolder(self.run)).note or super().why_on_cpu

    @property
    def has_gone(self) -> bool:
        return bool(self.model) and super().has_gone

    def here(self) -> ServedModel:
        if not self.model:
            raise InputError("This needs the model here, and it comes home when the run ends. Wait, or stop the run.")
        get_engine(self.engine).require_packages(None)
        return ServedModel(**{name: value for name, value in vars(self).items() if name != "variant"})

    def stream(
        self,
        method: str,
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Generator[Any, None, Any]:
        assert self.run
        link, files = _link_to(RunFolder(self.run)), self._files_in(arguments)
        may_go = files is not None and not self.in_float32 and not method.startswith(_ONLY_HERE)
        if may_go and not (self.model and link.has_just_failed):
            has_answered = False
            try:
                with link.turn:
                    replies = self._ask_there(link, method, arguments, keywords, files or [], cancelled)
                    while True:
                        part = next(replies)
                        has_answered = True
                        yield part
            except StopIteration as end:
                self._tell(link)
                return end.value
            except (Unreachable, Refused) as error:
                if has_answered or not self.model:
                    raise
                link.note = f"{error} The copy on this computer answers."
                self._tell(link)
        return (yield from self.here().stream(method, arguments, keywords, cancelled))

    def _tell(self, link: _Link) -> None:
        if link.note and link.note != link.has_said and not self.is_quiet:
            link.has_said = link.note
            say(link.note)

    def _ask_there(
        self,
        link: _Link,
        method: str,
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        files: list[Path],
        cancelled: Callable[[], bool],
    ) -> Generator[Any, None, Any]:
        tree = str(link.find(self.variant, not self.model, cancelled)["asked"])
        if files:
            link.upload(files)
        there = {str(path): f"{tree}{path}" for path in files}
        request = pickle.dumps((tuple(_moved(one, there) for one in arguments), dict(keywords)))
        hints = {name: self.settings.get(name) for name in _READING}
        try:
            result = yield from link.exchange("call", request, cancelled, method=method, hints=hints)
        except InputError as error:
            raise type(error)(str(error).replace(tree, "")) from None
        link.note = result["why_on_cpu"] and without_escapes(f"On {link.copy.host}: {result['why_on_cpu']}")
        return _moved(decoded(result["value"]), {new: old for old, new in there.items()})

    def _files_in(self, arguments: tuple[Any, ...]) -> list[Path] | None:
        """Return the files that a call reads, or None if it may read some that cannot be told from here."""
        reads_images = any(value for name, value in self.settings.items() if name.startswith("image"))
        files: list[Path] = []
        for one in arguments:
            if isinstance(one, tuple) and any(isinstance(item, Source) for item in one):
                return None
            if not isinstance(one, Source):
                continue
            if one.map or one.part or one.corpus or (one.paths and reads_images):
                return None
            cells = one.frame.to_numpy(object).ravel() if one.frame is not None and reads_images else ()
            images = {Path(cell) for cell in cells if isinstance(cell, str) and is_image_name(cell)}
            if not all(path.is_absolute() and path.is_file() for path in images):
                return None
            files += [*one.paths, *sorted(images)]
        return files


def _moved(value: Any, paths: Mapping[str, str]) -> Any:
    """Return an argument or a result with the other side's paths."""
    if paths and isinstance(value, Source):
        moved = tuple(Path(paths[str(path)]) for path in value.paths)
        return replace(value, paths=moved, frame=_moved(value.frame, paths))
    if paths and isinstance(value, pd.DataFrame):
        value = value.copy()
        for name, column in list(value.items()):
            if pd.api.types.is_string_dtype(column.dtype):
                cells = [paths.get(cell, cell) if isinstance(cell, str) else cell for cell in column]
                value[name] = pd.Series(cells, value.index, dtype=column.dtype)
    return value
