"""Write figures and Markdown pages to the results directory."""

import math
from pathlib import Path

from matplotlib.figure import Figure

RESULTS_DIRECTORY = Path("results")


def create_figure(width_inches, height_inches):
    return Figure((width_inches, height_inches), dpi=100, layout="constrained")


def save_figure(name, figure):
    figure.savefig(RESULTS_DIRECTORY / f"{name}.png")
    print(f"wrote {RESULTS_DIRECTORY / name}.png")


def _format_cell(value):
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def format_markdown_table(table):
    rows = [list(table.columns), ["---"] * table.shape[1], *table.astype(object).to_numpy()]
    return "".join(f"| {' | '.join(map(_format_cell, row))} |\n" for row in rows)


def save_page(name, title, *blocks):
    """Write and print the page `name`.md. Each of `blocks` is a paragraph or a DataFrame."""
    paragraphs = [f"# {title}"]
    for block in blocks:
        paragraph = block if isinstance(block, str) else format_markdown_table(block)
        paragraphs.append(paragraph.strip())
    text = "\n\n".join(paragraphs)
    (RESULTS_DIRECTORY / f"{name}.md").write_text(text + "\n", "utf-8")
    print(text, end="\n\n")
