"""Reads the LaTeX tables of a report, and writes the suite records that they depend on."""

import json
import re
from pathlib import Path


def write_suite_record(paths_by_method, name="s", **fields):
    names = {path.name: method for method, paths in paths_by_method.items() for path in paths}
    (directory := Path("runs/report", name)).mkdir(parents=True)
    record = {"format": 1, "title": name, "name": name, "names": names, "rank_by": "miou", "published": None, **fields}
    (directory / "suite.json").write_text(json.dumps(record))


def read_paper_table(name="*", directory="report"):
    [path] = Path(directory).glob(f"table-{name}.tex")
    return path.read_text(encoding="utf-8")


def parse_latex_rows(code):
    """Return the cells after the first by the first. Bold text is in asterisks, and other markup is removed."""
    code = re.sub(r"\\phantom\{[^{}]*\}|\\scriptsize", "", code)
    code = re.sub(r"\\textbf\{([^{}]*)\}", r"*\1*", code)
    for old, new in ((r"\,$\pm$\,", " ± "), ("$-$", "-"), (r"$\cdot$", "·"), (r"$\Delta$", "Δ"), (r"\%", "%")):
        code = code.replace(old, new)
    lines = [re.sub(r"[{}]", "", line).removesuffix(r" \\") for line in code.splitlines() if " & " in line]
    return {cells[0]: cells[1:] for cells in (line.split(" & ") for line in lines)}
