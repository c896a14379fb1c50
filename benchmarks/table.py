"""Prints results as Markdown, which reads well in a terminal and pastes into the docs."""

from collections.abc import Mapping, Sequence


def print_table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        heading, *cells = (_text(value) for value in (name, *values))
        width = max(map(len, (heading, *cells)))
        align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        columns.append([align(text, width) for text in (heading, "-" * width, *cells)])
    table = "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    print(f"\n{title}\n\n{table}", flush=True)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)
