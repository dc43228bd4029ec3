"""The manual's page of figures. Each table follows a comment with its benchmark and its machine."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def names():
    return re.findall(r"^<!-- (\w+): ", PAGE.read_text("utf-8"), re.MULTILINE)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write(name, table, machine):
    old, new = rf"<!-- {name}: .*\n\n(\|.*\n)*", f"<!-- {name}: {machine} -->\n\n{table}\n"
    PAGE.write_text(re.sub(old, lambda _: new, PAGE.read_text("utf-8")), "utf-8")
