"""Run a notebook to its end in a real kernel, and print what its cells show."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    print(f"Running {path} ...", flush=True)
    resources = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, timeout=None, store_widget_state=False, resources=resources).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            shown = [output.get("text") or output.get("data", {}).get("text/plain") for output in cell.outputs]
            print(f"\n>>> {cell.source}", *filter(None, shown), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
