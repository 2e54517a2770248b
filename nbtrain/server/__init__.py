"""Jupyter Server routes, which reach a run without going through its kernel."""

from pathlib import Path
from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    from nbtrain.server.routes import add_routes

    add_routes(server.web_app, Path(server.root_dir))
