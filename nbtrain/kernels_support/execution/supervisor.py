"""The small detached process that takes a run through its stages and records how it ended."""

import os
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from nbtrain.core.errors import InputError
from nbtrain.core.files import link_folder, read_json, remove_folder
from nbtrain.engines.registry import framework_of
from nbtrain.kernels_support.execution import children, failures, gpus
from nbtrain.kernels_support.execution.failures import StallWatch
from nbtrain.kernels_support.execution.worker_group import WorkerGroup
from nbtrain.kernels_support.store import catalog, housekeeping, identity, models
from nbtrain.kernels_support.store.event_log import FROM_SCRATCH, EventWriter, latest_progress, read_events
from nbtrain.kernels_support.store.folder import ACTIVE, HEARTBEAT_SECONDS, RunFolder, tail
from nbtrain.models.bases import link_model
from nbtrain.models.revisions import superseded
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.fast_paths import outcomes

_POLL_SECONDS = 0.05
_GPU_POLL_SECONDS = 1.0


class Ended(Exception):
    def __init__(self, status: str, cause: str | None = None) -> None:
        self.status, self.cause = status, cause


def _awaits_its_place(state: dict[str, Any]) -> bool:
    """A run is also "running" from its launch until its supervisor's first heartbeat."""
    return bool(state["status"] == "queued" or (state["status"] == "running" and "supervisor" not in state))


class Supervisor:
    def __init__(self, folder: RunFolder, *, in_job: bool = False) -> None:
        """`in_job` says that a scheduler started it, so that it does not hold the run's lock."""
        self.folder, self.record, self.in_job = folder, folder.record(), in_job
        self.turn: gpus.Lease | None = None
        self.options = self.record["options"]
        self.lease: gpus.Lease | None = None
        self.stage: str | None = None
        self.last_words: dict[str, Any] = {}
        """What the final state says besides."""
        self._beat: tuple[Any, float] = (None, 0.0)
        self._stalls, self._is_stalled = StallWatch(folder, self.record["inputs"]), False

    def run(self) -> None:
        try:
            housekeeping.clear_leftovers(self.folder)
            self.folder.reserve_space()
            self.run_stages()
            ending = Ended("done")
        except Ended as ended:
            ending = ended
        except InputError as error:
            ending = Ended("failed", str(error))
        except Exception as error:
            traceback.print_exc()
            ending = Ended("failed", f"The run's supervisor raised {error!r}. run.resume() tries again.")
        if self.lease:  # Whoever waits for the run asks its model next, which should find the GPU free.
            self.lease.release()
        while self.folder.exists():
            try:
                return self.folder.write_state(
                    ending.status,
                    cause=ending.cause,
                    stage=self.stage,
                    result=self.folder.headline(),
                    **self.last_words,
                    **latest_progress(self.folder.events, self.stage),
                )
            except OSError:  # On a full disk, this frees room for the last word.
                if not self.folder.release_reserve():
                    raise

    def run_stages(self) -> None:
        self.borrow_models()
        for number, stage in enumerate(self.record["stages"], 1):
            self.stage = stage["name"]
            if not self.folder.result(stage["name"]) and not self.link_finished(stage):
                self._run_stage(number, stage)

    def borrow_models(self) -> None:
        """Wait for each run that --model run:NAME names, and link its model in."""
        for name, described in self.record["inputs"].items():
            target = self.folder.path / "inputs" / name
            if "run" not in described or target.exists():
                continue
            earlier = models.folder_of(described, self.folder.path.parent)
            while earlier.state()["status"] in ACTIVE:
                self._wait_in_queue(f"Waiting for {earlier.record()['name']} to finish")
            link_model(models.promised_model(earlier, described).path, target, within=earlier.path)

    def link_finished(self, stage: dict[str, Any]) -> bool:
        """Take over another run's finished stage with the same key, history included."""
        name = stage["name"]
        for other, record in [] if self.record["fresh"] else reversed(catalog.list_runs(self.folder.path.parent)):
            if (other.result(name) or {}).get("key") == stage["key"] and self._takes_over(other, name):
                with EventWriter(self.folder.events) as log:
                    log.rewind(name, FROM_SCRATCH)
                    for event in read_events(other.events):
                        if event["stage"] == name:
                            log(event)
                    text = f"The {name} stage is the one that {record['name']} finished, so it was not run again."
                    log({"kind": "note", "stage": name, "step": None, "time": time.time(), "text": text})
                link_folder(other.stage(name), self.folder.stage(name))
                return True
        return False

    def _takes_over(self, other: RunFolder, stage: str) -> bool:
        """Say whether what a stage's key leaves out is the same too. If so, this run now has the other's hub models."""
        if not identity.may_share(self.record, other, stage):
            return False
        ours, theirs = self.folder.record()["revisions"], other.record()["revisions"]
        if any(ours[name] != theirs[name] for name in theirs.keys() & ours.keys()):
            return False
        if new := {name: commit for name, commit in theirs.items() if name not in ours}:
            if superseded(new):
                return False
            with catalog.changing(self.folder.path.parent):
                self.folder.update_record(revisions=ours | new)
        return True

    def _run_stage(self, number: int, stage: dict[str, Any]) -> None:
        if self.folder.stop_requested():
            raise Ended("stopped")
        hosts = (self.options.get("hosts") or [])[: None if stage["parallel"] else 1]
        device, each = self._place(), self.options["procs"] if stage["parallel"] else 1
        if self.link_finished(stage):  # Another run may have finished it while this one waited.
            return
        count = each * max(len(hosts), 1)
        outcomes.forget_attempts(self.folder.stage(stage["name"]))  # An earlier supervisor did not see how it ended.
        logs = [self.folder.logs / f"{number}-{stage['name']}-rank{rank}.log" for rank in range(count)]
        # Other machines can reach only the shared file system.
        with tempfile.TemporaryDirectory(
            prefix=".nbtrain-", dir=self.folder.path if hosts else None, ignore_cleanup_errors=True
        ) as scratch:
            group = WorkerGroup(
                framework_of(self.record["engine"]),
                stage,
                [str(self.folder.path), stage["name"], device, scratch],
                Path(scratch),
                logs,
            )
            try:
                if hosts:
                    group.start_on(hosts)
                else:
                    held = self.lease.gpus if self.lease else []
                    group.start_here(held, deepspeed=bool(self.options.get("deepspeed")))
                self._stalls = StallWatch(self.folder, self.record["inputs"])
                codes = self._watch(group.ranks, Checkpoints(self.folder.stage(stage["name"]) / "checkpoints"))
            finally:
                group.end()
            records = {
                rank: record for rank in range(count) if (record := read_json(Path(scratch) / f"failure-{rank}.json"))
            }
        if not self.folder.exists():
            raise Ended("failed")
        remove_folder(self.folder.stage(stage["name"]) / "snapshots")
        housekeeping.clear_leftovers(self.folder)
        if self.folder.result(stage["name"]):
            return
        # A worker that is still starting has no handler yet for the signal that asks the run to stop.
        was_warned = self.folder.stop_requested() and any(-code in children.WARNINGS for code in codes.values())
        if failures.STOPPED_CODE in codes.values() or not codes or was_warned:
            raise Ended("stopped")
        if outcomes.blame_attempt(self.folder.stage(stage["name"]), codes):
            self._run_stage(number, stage)
            return
        options = failures.as_trained(self.options, self.folder.resolved(stage["name"]), stage["name"])
        raise Ended("failed", failures.explain(codes, records, options, tail(group.logs[min(codes)], 1000)))

    @cached_property
    def _gpus(self) -> list[str]:
        """Return the GPUs that the run may use."""
        device, is_tensorflow = self.options["device"], framework_of(self.record["engine"]) == "tensorflow"
        found = [] if self.options.get("hosts") else gpus.candidates(device)
        if found and is_tensorflow and not gpus.are_usable():
            if device != "auto":
                raise InputError(f"--device {device} cannot be used. {gpus.ADVICE}")
            with EventWriter(self.folder.events) as log:  # Under no stage, since a stage's start rewinds its own.
                text = f"The CPU trains. {gpus.ADVICE}"
                log({"kind": "note", "stage": "", "step": None, "time": time.time(), "text": text})
            return []
        return gpus.for_processes(found, self.options["procs"], may_share=is_tensorflow)

    def _place(self) -> str:
        """Wait for a free GPU for each process, or for all if there are fewer. They are kept through all stages."""
        hosts, count = self.options.get("hosts"), min(self.options["procs"], len(self._gpus))
        if self.record["takes_turns"] and not (self.lease or self.turn or self.in_job):
            self._let_earlier_runs_start()
        while count and not self.lease:
            # Who names a GPU gets it, however full it is.
            roomy = self._gpus if ":" in self.options["device"] else gpus.with_room(self._gpus)
            self.lease = gpus.Lease.take(roomy, count)
            if not self.lease:
                gpus.ask_for(self._gpus)
                full = f": other programs fill {len(self._gpus) - len(roomy)} of {len(self._gpus)}"
                self._wait_in_queue("Waiting for a free GPU" + (full if len(roomy) < count else ""), _GPU_POLL_SECONDS)
        # One run uses all of a machine's cores, so those of sweeps go one at a time.
        machines = [f"host-{host}" for host in hosts or ()] or ["cpu"]
        while self.record["takes_turns"] and not (self.lease or self.turn or self.in_job):
            self.turn = gpus.Lease.take(machines, len(machines))
            if not self.turn:
                self._wait_in_queue("Waiting for its turn")
        if hosts:
            return str(self.options["device"])
        return "cuda" if self.lease else "mps" if self.options["device"] == "mps" else "cpu"

    def _let_earlier_runs_start(self) -> None:
        """A lock goes to whoever asks first, but a sweep's runs that want the same place should start in order."""

        def queue_of(record: dict[str, Any]) -> list[Any]:
            return [record["origin"].get("sweep"), *map(record["options"].get, ("device", "hosts", "slurm"))]

        for other, record in reversed(catalog.list_runs(self.folder.path.parent)):
            if record["created"] < self.record["created"] and queue_of(record) == queue_of(self.record):
                while _awaits_its_place(other.state()):
                    self._wait_in_queue("Waiting for its turn")

    def _watch(self, workers: Sequence[Any], checkpoints: Checkpoints) -> dict[int, int]:
        """Watch the workers until all end or one fails.

        Returns the exit statuses that tell why, or none if a stop had to be forced.
        """
        grace = float(os.environ.get("NBTRAIN_STOP_SECONDS", "60"))
        deadline = None
        while self.folder.exists():
            codes = {rank: code for rank, worker in enumerate(workers) if (code := worker.poll()) is not None}
            if len(codes) == len(workers) or any(codes.values()):
                return {rank: code for rank, code in codes.items() if code} or codes
            if self.folder.stop_requested():
                deadline = deadline or time.monotonic() + grace
                # Saving a large model is what a stop is for, and gets more time.
                if time.monotonic() > deadline + (10 * grace if checkpoints.being_written() else 0):
                    print("The workers did not stop in time, so work since the last checkpoint is lost.", flush=True)
                    break
            self._heartbeat("running", workers)
            time.sleep(_POLL_SECONDS)
        return {}

    def _wait_in_queue(self, reason: str, seconds: float = 0.25) -> None:
        if self.folder.stop_requested() or not self.folder.exists():
            raise Ended("stopped")
        self._heartbeat("queued", [], reason)
        time.sleep(seconds)

    def _heartbeat(self, status: str, workers: Sequence[Any], waiting: str | None = None) -> None:
        news = (status, self.stage, waiting)
        if news == self._beat[0] and time.monotonic() - self._beat[1] < HEARTBEAT_SECONDS:
            return
        self._beat = (news, time.monotonic())
        memory, pids = 0, [worker.pid for worker in workers if worker.pid]
        for pid in pids:
            with suppress(psutil.Error):
                memory += psutil.Process(pid).memory_info().rss
        latest = latest_progress(self.folder.events, self.stage)
        warning = self._stalls.warning(latest.get("progress", {}).get("phase") if workers else None)
        for pid in pids if warning and not self._is_stalled else ():
            with suppress(OSError):
                os.kill(pid, children.SHOW_STACK)
        self._is_stalled = bool(warning)
        with suppress(OSError):  # A full disk is for the worker to report.
            self.folder.write_state(
                status,
                stage=self.stage,
                waiting=waiting,
                memory=memory,
                supervisor=os.getpid(),
                workers=pids,
                in_job=self.in_job,
                warning=warning,
                **latest,
            )
