"""The panel of a sweep or a comparison."""

from collections.abc import Sequence

from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.widgets.base import bundle
from nbtrain.widgets.group_view import GroupView
from nbtrain.widgets.live import LivePanel


class ComparisonPanel(LivePanel):
    _esm = bundle("comparison.js")

    def __init__(self, folders: Sequence[RunFolder]) -> None:
        super().__init__(GroupView({folder.id: folder for folder in folders}), folders)

    def __repr__(self) -> str:
        return f"<Panel of {len(self._subject)} runs>"
