import re
import subprocess
from pathlib import Path

from export_helpers import write_special_character_runs
from helpers import FULL_LABELS, require_executable, write_dataset_file, write_separable_source
from report_helpers import SPECIAL_CHARACTER_NAMES, write_fake_run, write_fake_seed_runs
from table_helpers import parse_latex_rows, read_paper_table, write_suite_record

SUITE = r"""dataset = "d.toml"
seed = [0, 1]
baseline = "first"
percent = true
class_metric = "f1"
columns = ["mean_f1"]
method = [{ name = "first", model = "nearest-mean" }, { model = "elm", latex = '$\mathcal{E}_1$' }]
"""


def test_paper_tables_with_special_characters_and_many_cells_fit_two_column_pages(cli):
    write_special_character_runs(dataset=f"{SPECIAL_CHARACTER_NAMES[3]}.toml")
    latin_letters = "".join(map(chr, [*range(0xC0, 0x17F), *range(0x391, 0x3CA), *range(0x2013, 0x2022)]))
    write_fake_run(model="long " * 40 + "a/path" * 20, loss=latin_letters, dataset="odd", provenance={"data": "odd"})
    for index in range(45):
        classes = [f"c{number}" for number in range(20)]
        write_fake_run(loss=f"loss{index}", classes=classes, dataset="large", provenance={"data": "large"})
    options = {"classes": [f"class-number-{number}" for number in range(16)], "provenance": {"data": "pines"}}
    runs = {
        f"method number {index}": write_fake_seed_runs(
            (0, 1), model=f"m{index}", labels=("full", "shared")[index // 6], dataset="pines", **options
        )
        for index in range(9)
    }
    published = {"source": "Doe 2020", "rows": [{"method": "MFT", "source": "Roe 2021", "oa": 0.99}]}
    table_options = {"baseline": ["method number 0"], "latex": {"method number 1": r"$\mathcal{L}_{ca}$"}}
    write_suite_record(runs, rank_by="oa", published=published, table_options=table_options)
    cli("report --title", SPECIAL_CHARACTER_NAMES[4])
    inputs = "".join(rf"\input{{{path.stem}}}" for path in sorted(Path("report").glob("table-*.tex")))
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    Path("report/paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")

    arguments = [require_executable("pdflatex"), "-halt-on-error", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(arguments, cwd="report", stdin=subprocess.DEVNULL, capture_output=True, check=False)

    assert process.returncode == 0, process.stdout[-600:]
    assert re.findall(rb"Overfull.*|Float too large.*", process.stdout) == []
    text = subprocess.check_output([require_executable("pdftotext"), "report/paper.pdf", "-"], text=True)
    for expected in (r"\input{/x} 100%", "[U+9053]", "loss44", "c19", "class-number-15", "MFT", "Continued"):
        assert expected in text


def test_bench_table_options_reach_terminal_and_later_report(cli):
    splits = ("train", "val", "test")
    write_dataset_file(
        *(write_separable_source(split, [index], split) | {"labels": FULL_LABELS} for index, split in enumerate(splits))
    )
    Path("s.toml").write_text(SUITE)
    stdout = cli("bench s.toml").stdout
    [first_line] = (line.split() for line in stdout.splitlines() if line.startswith("first"))
    assert first_line[:7] == ["first", "100.0", "100.0", "100.0", "100.0", "±", "0.0"]
    assert "Class columns: F1." in stdout
    assert "mathcal" not in stdout
    assert "LaTeX table: runs/report/s/table-s-d.tex" in stdout
    cli("report")
    code = read_paper_table("s-d")
    assert code == read_paper_table("s-d", "runs/report/s")
    assert list(parse_latex_rows(code)) == ["Method", "first", r"$\mathcalE_1$"]
    cli("report --no-percent")
    assert parse_latex_rows(read_paper_table())["first"][2:5] == ["*1.000* ± 0.000", "*1.000* ± 0.000", "baseline"]
    assert "1.000 ± 0.000" in cli("bench s.toml --no-percent").stdout
    run_lines = cli("run --dataset d.toml --model nearest-mean --percent --columns mean_f1").stdout.splitlines()
    [header_index] = (index for index, line in enumerate(run_lines) if "mF1" in line)
    assert run_lines[header_index + 2].split()[2:7] == ["100.0"] * 5
