"""Write docs/flags.md from the option declarations."""

from pathlib import Path

from nbtrain.api.functions import all_options
from nbtrain.core.flags import description, grouped, signature
from nbtrain.engines.registry import ENGINES, get_engine

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"


def page() -> str:
    lines = [
        "# Flags",
        "",
        "`make docs` writes this page from the option declarations. In Python, `--batch-size 8` is `batch_size=8`.",
    ]
    for name in ENGINES:
        lines += ["", f"## %{name}", "", "| Flag | Group | Meaning |", "|---|---|---|"]
        for group, options in grouped(all_options(get_engine(name))).items():
            for option in options:
                cells = (f"`{signature(option)}`", group, description(option).replace("*", r"\*").replace("<", r"\<"))
                lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
