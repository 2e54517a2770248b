import asyncio
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from nbtrain.kernels_support import catalog
from nbtrain.kernels_support.folder import ACTIVE


class StopHandler(APIHandler):
    """Runs are named by id and looked up in the user's index, so no request can name a path."""

    auth_resource = "nbtrain"

    @web.authenticated
    @authorized
    async def post(self, run_id: str) -> None:
        folder = await asyncio.to_thread(catalog.find_by_id, run_id)
        if folder is None:
            raise web.HTTPError(404, "There is no such run.")
        if (status := folder.state()["status"]) in ACTIVE:
            folder.request_stop()
        self.set_status(202)
        await self.finish({"status": status})


def add_routes(application: Any) -> None:
    stop = url_path_join(application.settings["base_url"], "nbtrain", "api", "runs", "([0-9a-f]+)", "stop")
    application.add_handlers(".*$", [(stop, StopHandler)])
