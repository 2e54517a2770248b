"""A case writes its own rows in docs/performance.md, in the table below its file's marker."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    target: str = ""
    met: bool = True


def record(script: str, case: str, figures: list[Figure], page: Path = PAGE) -> None:
    """Replace the case's rows, or add them at the table's end."""
    lines = page.read_text().splitlines()
    start = lines.index(f"<!-- benchmarks/{script}.py -->") + 3  # Past the table's head.
    old = list(takewhile(lambda line: line.startswith("|"), lines[start:]))
    cases: dict[str, list[str]] = {}
    for line in old:
        if line.startswith("| `"):
            rows = cases.setdefault(line.split("`")[1], [])
        rows.append(line)
    cases[case] = [_row("" if number else f"`{case}`", figure) for number, figure in enumerate(figures)]
    lines[start : start + len(old)] = [line for rows in cases.values() for line in rows]
    page.write_text("\n".join(lines) + "\n")


def _row(case: str, figure: Figure) -> str:
    cells = (case, figure.name, figure.value if figure.met else f"**{figure.value}**", figure.target)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
