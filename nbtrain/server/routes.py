"""Runs are named by id and looked up in the user's index, so no request can name a path."""

import asyncio
import json
import os
import secrets
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from nbtrain.core.errors import InputError
from nbtrain.kernels_support.store import catalog, housekeeping
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.server.listing import Listing
from nbtrain.training import review
from nbtrain.widgets.view_model import RunView

_MOST_VIEWS = 16


class Views:
    """The sections of the runs that are open in tabs. A tab says what it has, and gets what is newer."""

    def __init__(self) -> None:
        self._open: dict[RunFolder, tuple[RunView, str, Counter[str]]] = {}
        self._lock = threading.Lock()

    def news(self, folder: RunFolder, have: list[str]) -> dict[str, Any]:
        with self._lock:
            view, serial, changes = (
                self._open.pop(folder) if folder in self._open else (RunView(folder), secrets.token_hex(4), Counter())
            )
            self._open[folder] = view, serial, changes
            if len(self._open) > _MOST_VIEWS:
                del self._open[next(iter(self._open))]
            changes.update(view.refresh())
            versions = {name: f"{name}-{serial}-{count}" for name, count in changes.items()}
            sections = {name: view.section(name) for name, version in versions.items() if version not in have}
            return {"versions": list(versions.values()), "sections": sections}


class _Handler(APIHandler):
    auth_resource = "nbtrain"

    def initialize(self, listing: Listing, views: Views) -> None:
        self.listing, self.views = listing, views

    async def folder(self, run_id: str) -> RunFolder:
        if (folder := await asyncio.to_thread(self.listing.find, run_id)) is None:
            raise web.HTTPError(404, "There is no such run.")
        return folder

    async def refuse(self, message: str) -> None:
        self.set_status(409)
        await self.finish({"message": message})


class RunsHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.finish({"runs": await asyncio.to_thread(self.listing.rows)})


class RunHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, run_id: str) -> None:
        folder = await self.folder(run_id)
        try:
            await self.finish(await asyncio.to_thread(self.views.news, folder, self.get_arguments("have")))
        except InputError as error:
            await self.refuse(str(error))

    @web.authenticated
    @authorized
    async def delete(self, run_id: str) -> None:
        try:
            await asyncio.to_thread(housekeeping.remove, await self.folder(run_id))
        except InputError as error:
            return await self.refuse(str(error))
        await self.finish({})


class StopHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, run_id: str) -> None:
        """Also reaches the user's runs outside the root, which a notebook's panel may be showing."""
        folder = await asyncio.to_thread(catalog.find_by_id, run_id) or await self.folder(run_id)
        if (status := folder.state()["status"]) in ACTIVE:
            folder.request_stop()
        self.set_status(202)
        await self.finish({"status": status})


class DecideHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, run_id: str) -> None:
        """Save a decision of the Review tab."""
        folder = await asyncio.to_thread(catalog.find_by_id, run_id) or await self.folder(run_id)
        try:
            await asyncio.to_thread(review.decide, folder.path, self.get_json_body())
        except InputError as error:
            return await self.refuse(str(error))
        await self.finish({})


class ResumeHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, run_id: str) -> None:
        """With the Python that started the run, since the server's own may lack its libraries."""
        folder = await self.folder(run_id)
        origin = folder.record().get("origin") or {}
        python, start = (
            given if given and Path(given).exists() else None for given in (origin.get("python"), origin.get("folder"))
        )
        command = [python or sys.executable, "-P", "-m", "nbtrain", "resume", str(folder.path), "--no-wait"]
        quiet = asyncio.subprocess.DEVNULL
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=start,
            env=os.environ | origin.get("variables", {}),
            stdin=quiet,
            stdout=quiet,
            stderr=asyncio.subprocess.PIPE,
        )
        _, complaint = await process.communicate()
        if process.returncode:
            return await self.refuse(complaint.decode(errors="replace").strip().removeprefix("nbtrain: ")[-1000:])
        self.set_status(202)
        await self.finish({"status": folder.state()["status"]})


class DemoHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        package = Path(__file__).parents[1]
        # A wheel has them inside the package, and a checkout beside it.
        for path in (parent / "demo_notebooks" / f"{name}.ipynb" for parent in (package, package.parent)):
            if path.exists():
                return await self.finish(json.loads(path.read_bytes()))
        raise web.HTTPError(404, "There is no such demo.")


def add_routes(application: Any, root: Path) -> None:
    routes = {
        "runs": RunsHandler,
        "runs/([0-9a-f]+)": RunHandler,
        "runs/([0-9a-f]+)/stop": StopHandler,
        "runs/([0-9a-f]+)/resume": ResumeHandler,
        "runs/([0-9a-f]+)/decide": DecideHandler,
        "demos/([a-z_]+)": DemoHandler,
    }
    base, shared = (
        url_path_join(application.settings["base_url"], "nbtrain", "api"),
        {"listing": Listing(root), "views": Views()},
    )
    application.add_handlers(".*$", [(f"{base}/{pattern}", handler, shared) for pattern, handler in routes.items()])
