"""A function from the user's own module is pickled by its name alone, so a run keeps the module's source too."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_MODULES = 300
"""The nearest are kept. A checkout of a whole framework would have thousands."""

Sources = dict[str, dict[str, Any]]
"""By module: its `file`, its `source` and, for a package, its `folders`."""


def sources_of(names: Iterable[str]) -> Sources:
    """Return the sources of these modules, and of all that they import, where they are the user's own.

    None is imported.
    """
    sources: Sources = {}
    waiting, seen = deque(sorted(names)), {"", "__main__"}
    while waiting and len(sources) < _MOST_MODULES:
        if (name := waiting.popleft()) in seen or name.partition(".")[0] == "nbtrain":
            continue
        seen.add(name)
        with suppress(ImportError, OSError, SyntaxError, ValueError):  # The worker will meet that itself, if it must.
            if (spec := _find(name)) and (file := _own_file(spec)):
                source = importlib.util.decode_source(Path(file).read_bytes()) if spec.origin else ""
                folders = spec.submodule_search_locations and list(spec.submodule_search_locations)
                waiting += [name.rpartition(".")[0], *_imported_by(source, spec.parent or "")]
                sources[name] = {"file": file, "source": source, "folders": folders}
    return sources


def import_from(sources: Mapping[str, Mapping[str, Any]]) -> None:
    """Import these modules as they were, from now on."""
    sys.meta_path.insert(0, _Importer(sources))


def _find(name: str) -> ModuleSpec | None:
    parent = name.rpartition(".")[0]
    if not parent or name in sys.modules:
        return importlib.util.find_spec(name)
    package = _find(parent)
    if package is None or not package.submodule_search_locations or not _own_file(package):
        return None
    try:
        return PathFinder.find_spec(name, list(package.submodule_search_locations))
    except KeyError:  # A folder with no __init__.py asks for its parent, which is not imported.
        folder = Path(next(iter(package.submodule_search_locations)), name.rpartition(".")[2])
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        return spec


def _own_file(spec: ModuleSpec) -> str | None:
    file = spec.origin or str(Path(next(iter(spec.submodule_search_locations or ()), ""), "__init__.py"))
    is_installed = file.startswith((*INSTALLED, site.getusersitepackages())) or "-packages/" in file
    return file if file.endswith(".py") and not is_installed else None


def _imported_by(source: str, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


class _Importer(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    def __init__(self, sources: Mapping[str, Mapping[str, Any]]) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not (kept := self._sources.get(fullname)):
            return None
        return importlib.util.spec_from_file_location(
            fullname, kept["file"], loader=self, submodule_search_locations=kept["folders"]
        )

    def get_filename(self, fullname: str) -> str:
        return str(self._sources[fullname]["file"])

    def get_data(self, path: str) -> bytes:
        """Read one of a package's data files."""
        return Path(path).read_bytes()

    def get_source(self, fullname: str) -> str:
        return str(self._sources[fullname]["source"])

    def get_code(self, fullname: str) -> Any:
        return compile(self.get_source(fullname), self.get_filename(fullname), "exec", dont_inherit=True)
