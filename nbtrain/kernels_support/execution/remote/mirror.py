"""The process that stands in for a remote run's supervisor: it sends the run, and keeps its folder here current."""

import os
import time
import traceback
from contextlib import suppress
from typing import Any

from nbtrain.core.files import digest, read_json, state_folder, write_json
from nbtrain.core.text import size_text
from nbtrain.engines.registry import framework_of
from nbtrain.kernels_support.execution import gpus
from nbtrain.kernels_support.execution.remote import environment, uploads
from nbtrain.kernels_support.execution.remote.connection import Connection, Unreachable
from nbtrain.kernels_support.execution.remote.copies import RemoteCopy, key_of
from nbtrain.kernels_support.execution.remote.downloads import Downloads
from nbtrain.kernels_support.execution.supervisor import Ended, Supervisor
from nbtrain.kernels_support.store import catalog, fingerprints, identity
from nbtrain.kernels_support.store.event_log import latest_progress
from nbtrain.kernels_support.store.folder import ACTIVE, HEARTBEAT_SECONDS, RunFolder

_POLL_SECONDS, _QUEUED_SECONDS, _LONGEST_PAUSE = 0.2, 1.0, 10.0


class Mirror(Supervisor):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._copy, self._key = RemoteCopy.of(folder), key_of(folder)
        self._host = self._copy.host
        self._ticked, self._pause = 0.0, 0.0
        self._shown: tuple[Any, float] = (None, 0.0)

    def run_stages(self) -> None:
        if self._copy.phase == "sending":
            self.borrow_models()
            if all(self.folder.result(one["name"]) or self.link_finished(one) for one in self.record["stages"]):
                return
        while True:
            try:
                self._connect_and_follow()
            except Unreachable as error:
                self._wait_to_retry(str(error))
            except Ended:
                raise
            except Exception as error:
                # Once the run may be training there, no fault on this side is a reason to call it failed.
                if self._copy.phase != "started":
                    raise
                traceback.print_exc()
                reason = error.strerror if isinstance(error, OSError) else str(error)
                self._wait_to_retry(f"The run's files cannot be fetched from {self._host}: {reason}.")

    def _connect_and_follow(self) -> None:
        turn = self._take_turn() if self._copy.phase != "started" else gpus.Lease()
        try:
            with Connection(self._host, self._tick) as connection:
                if connection.ask("ticket", run=self._key) != self._copy.ticket:
                    if self._copy.phase == "started":
                        raise Ended(
                            "failed",
                            f"{self._host} no longer has this run, as when a rented machine is replaced. "
                            "run.resume() sends it again, from the last checkpoint that came home.",
                        )
                    self._send(connection)
                if self._copy.phase != "started":
                    Downloads(self.folder).begin_with(connection.ask("sent", run=self._key))
                    self._advance("started")
                turn.release()
                self._follow(connection)
        finally:
            turn.release()

    def _take_turn(self) -> gpus.Lease:
        """Runs are sent to a machine one at a time, so that what they share travels once."""
        if self.record["takes_turns"]:
            for other, record in catalog.list_runs(self.folder.path.parent):
                is_before = record["created"] < self.record["created"] and record["options"].get("on") == self._host
                while is_before and other.is_alive() and RemoteCopy.of(other).phase == "sending":
                    self._wait_here("Waiting for its turn to be sent")
        while not (turn := gpus.Lease.take([f"to-{digest([self._host, str(state_folder())])}"], 1)):
            self._wait_here(f"Waiting for another run to be sent to {self._host}")
        return turn

    def _send(self, connection: Connection) -> None:
        uploads.require_same_python(self.record["inputs"], self._host, connection.python_minor)
        self._copy = RemoteCopy.update(self.folder, hosts=sorted({*self._copy.hosts, self._host}))
        wanted = environment.wanted(framework_of(self.record["engine"]), self._copy.extras, connection.python_minor)
        made = connection.ask_and_listen(
            "set_up", lambda line: self._show_sending(f"Setting up {self._host} for its first run: {line}"), **wanted
        )
        self._show_sending(f"Sending to {self._host}")
        files = uploads.files_of(self.folder, read_json(self.folder.path / ".remote" / "linked.json"))
        identity.check_data_unchanged(self.folder)
        self._note_inputs(made["versions"])

        def tell(done: int, total: int) -> None:
            self._show_sending(f"Sending to {self._host}: {size_text(done)} of {size_text(total)}")

        connection.upload(self._key, "next", files, tell)
        secrets = uploads.hub_secrets(self.folder, self._copy.hub_models)
        self._advance("starting")
        connection.ask(
            "start",
            run=self._key,
            ticket=self._copy.ticket,
            path=str(self.folder.path),
            cwd=self.record["origin"]["folder"],
            record=uploads.record_there(self.folder),
            python=made["python"],
            secrets=secrets,
        )

    def _note_inputs(self, versions: dict[str, str]) -> None:
        """Record what a worker here would have: large files' hashes, and the files that functions read."""
        for stamp in (stamp for given in self.record["inputs"].values() for stamp in given.get("files", ())):
            fingerprints.remember_hash(stamp, self.folder.cache)
        stamps = fingerprints.stamp_files(tuple(uploads.files_read(self.folder)), self.folder.path.parent)
        for stage in (stage["name"] for stage in self.record["stages"] if stamps):
            if not self.folder.result(stage):
                self.folder.stage(stage).mkdir(parents=True, exist_ok=True)
                write_json(self.folder.stage(stage) / "opened-sent.json", {stamp["path"]: stamp for stamp in stamps})
        self._update_record("versions", versions)

    def _update_record(self, name: str, values: dict[str, Any]) -> None:
        if (texts := {str(key): str(value) for key, value in values.items()}) != self.record[name]:
            with catalog.changing(self.folder.path.parent):
                self.folder.update_record(**{name: texts})
            self.record[name] = texts

    def _follow(self, connection: Connection) -> None:
        downloads, has_asked_to_stop = Downloads(self.folder), False
        while True:
            if self.folder.stop_requested() and not has_asked_to_stop:
                connection.ask("stop", run=self._key)
                has_asked_to_stop = True
            news = connection.ask("news", run=self._key)
            state, status = news["state"], news["state"]["status"]
            self._update_record("revisions", news["revisions"])
            left, total = downloads.fetch_some(connection, self._key, news, status not in ACTIVE)
            self._pause = 0.0
            names = [stage["name"] for stage in self.record["stages"]]
            self.stage = state["stage"] if state.get("stage") in names else self.stage
            if status not in ACTIVE and not left:
                self.last_words = {"machine": f"All of it has come home, so it needs nothing more from {self._host}."}
                if status in ("done", "stopped"):
                    raise Ended(status)
                raise Ended("failed", f"On {self._host}: {state.get('cause')}")
            fetching = f"Fetching from {self._host}: {size_text(total - left)} of {size_text(total)}"
            self._show(
                "queued" if status == "queued" else "running",
                waiting=_text(state.get("waiting")) if status in ACTIVE else fetching,
                warning=_text(state.get("warning")),
                memory=int(state.get("memory") or 0),
                machine=f"It trains on {self._host}, and goes on if this computer sleeps.",
            )
            if not left:
                time.sleep(_QUEUED_SECONDS if status == "queued" else _POLL_SECONDS)

    def _wait_to_retry(self, reason: str) -> None:
        self._pause = min(2 * self._pause or 0.5, _LONGEST_PAUSE)
        is_there = self._copy.phase != "sending"
        warning = f"{reason} {'The run goes on there if the machine is up. ' * is_there}nbtrain keeps trying."
        had_stop, deadline = self.folder.stop_requested(), time.monotonic() + self._pause
        while time.monotonic() < deadline and self.folder.stop_requested() == had_stop:
            status = "running" if is_there else "queued"
            self._show(status, waiting=f"Waiting for {self._host}", warning=warning, cannot_stop=had_stop)
            self._tick()
            time.sleep(0.1)

    def _wait_here(self, reason: str) -> None:
        self._show_sending(reason)
        self._tick()
        time.sleep(0.1)

    def _show_sending(self, doing: str) -> None:
        self._show("queued", waiting=doing, machine="Keep this computer awake until the run has been sent.")

    def _show(self, status: str, **details: Any) -> None:
        news, (shown, when) = (status, self.stage, details | {"memory": None}), self._shown
        if time.monotonic() - when > (HEARTBEAT_SECONDS if news == shown else _POLL_SECONDS / 2):
            self._shown = (news, time.monotonic())
            with suppress(OSError):
                latest = latest_progress(self.folder.events, self.stage)
                self.folder.write_state(status, stage=self.stage, supervisor=os.getpid(), **details, **latest)

    def _advance(self, phase: str) -> None:
        self._require_wanted()
        self._copy = RemoteCopy.update(self.folder, phase=phase)

    def _tick(self) -> None:
        if time.monotonic() - self._ticked > _POLL_SECONDS:
            self._ticked = time.monotonic()
            self._require_wanted()

    def _require_wanted(self) -> None:
        is_unsent = self._copy.phase == "sending" and self.folder.stop_requested()
        if is_unsent or not self._copy.ticket or RemoteCopy.of(self.folder).ticket != self._copy.ticket:
            raise Ended("stopped")


def _text(value: Any) -> str | None:
    return str(value) if value else None
