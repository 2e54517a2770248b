"""Runs are named by id and looked up in the user's index, so no request can name a path."""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from nbtrain.core.errors import InputError
from nbtrain.kernels_support.execution.children import KEPT_VARIABLES
from nbtrain.kernels_support.execution.remote import copies
from nbtrain.kernels_support.store import catalog, signatures
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.server.listing import Listing, Views
from nbtrain.training import review
from nbtrain.widgets.selection import select
from nbtrain.widgets.view_model import suspects_near


def _reconnect(folder: RunFolder) -> None:
    with suppress(InputError):  # A run that is not trusted can still be looked at.
        copies.reconnect(folder)


class _Handler(APIHandler):
    auth_resource = "nbtrain"

    def initialize(self, listing: Listing, views: Views) -> None:
        self.listing, self.views = listing, views

    async def folder(self, run_id: str) -> RunFolder:
        if (folder := await asyncio.to_thread(self.listing.find, run_id)) is None:
            raise web.HTTPError(404, "There is no such run.")
        return folder

    async def any_folder(self, run_id: str) -> RunFolder:
        """Also the user's runs outside the root, which a notebook's panel may be showing."""
        return await asyncio.to_thread(catalog.find_by_id, run_id) or await self.folder(run_id)

    async def answer(self, work: Callable[..., Any], *arguments: Any) -> None:
        try:
            result = await asyncio.to_thread(work, *arguments)
        except InputError as error:
            return await self.refuse(str(error))
        await self.finish(result or {})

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
        await asyncio.to_thread(_reconnect, folder := await self.folder(run_id))
        await self.answer(self.views.news, folder, self.get_arguments("have"))

    @web.authenticated
    @authorized
    async def delete(self, run_id: str) -> None:
        await self.answer(lambda folder: {"left": copies.remove_everywhere(folder)}, await self.folder(run_id))


class SummaryHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, run_id: str) -> None:
        await self.answer(self.views.summary, await self.folder(run_id))


class ComparisonHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, summary: str) -> None:
        """A run that is nowhere to be found has been deleted. One outside the root is for a kernel to show."""
        folders = {key: await asyncio.to_thread(self.listing.find, key) for key in self.get_arguments("run")}
        missing = [key for key, folder in folders.items() if folder is None]
        if len(missing) == len(folders) or await asyncio.to_thread(any, map(catalog.find_by_id, missing)):
            raise web.HTTPError(404, "There are no such runs.")
        if summary:
            return await self.answer(self.views.summary, folders)
        await self.answer(self.views.news, folders, self.get_arguments("have"))


class NotebookHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, run_id: str) -> None:
        if path := await asyncio.to_thread(self.listing.notebook_of, await self.folder(run_id)):
            return await self.finish({"path": path})
        await self.refuse("The notebook that started this run is no longer here. Insert puts the run into another.")


class StopHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, run_id: str) -> None:
        folder = await self.any_folder(run_id)
        if (status := folder.state()["status"]) in ACTIVE:
            folder.request_stop()
            await asyncio.to_thread(_reconnect, folder)
        self.set_status(202)
        await self.finish({"status": status})


class DecideHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, run_id: str) -> None:
        """Save a decision of the Review tab."""
        await self.answer(review.decide, (await self.any_folder(run_id)).path, self.get_json_body())


class SuspectsHandler(_Handler):
    @web.authenticated
    @authorized(action="read")
    async def post(self, run_id: str) -> None:
        await self.answer(suspects_near, (await self.any_folder(run_id)).path, self.get_json_body())


class SelectHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, run_id: str) -> None:
        await self.answer(select, await self.any_folder(run_id), self.get_json_body())


class ResumeHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, run_id: str) -> None:
        """With the Python that started the run, since the server's own may lack its libraries."""
        folder = await self.folder(run_id)
        if not signatures.has_trusted_launcher(folder):
            return await self.refuse(str(signatures.refusal(folder)))
        origin = folder.record()["origin"]
        variables = {name: value for name, value in origin.get("variables", {}).items() if name in KEPT_VARIABLES}
        python, start = (
            given if given and Path(given).exists() else None for given in (origin.get("python"), origin.get("folder"))
        )
        command = [python or sys.executable, "-P", "-m", "nbtrain", "resume", str(folder.path), "--no-wait"]
        quiet = asyncio.subprocess.DEVNULL
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=start,
            env=os.environ | variables,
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
        "runs/([0-9a-f]+)/suspects": SuspectsHandler,
        "runs/([0-9a-f]+)/select": SelectHandler,
        "runs/([0-9a-f]+)/summary": SummaryHandler,
        "runs/([0-9a-f]+)/notebook": NotebookHandler,
        "comparison(/summary|)": ComparisonHandler,
        "demos/([a-z_]+)": DemoHandler,
    }
    base, shared = (
        url_path_join(application.settings["base_url"], "nbtrain", "api"),
        {"listing": Listing(root), "views": Views()},
    )
    application.add_handlers(".*$", [(f"{base}/{pattern}", handler, shared) for pattern, handler in routes.items()])
