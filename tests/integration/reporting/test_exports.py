import subprocess
from pathlib import Path

from export_helpers import write_special_character_runs
from helpers import require_executable
from report_helpers import SPECIAL_CHARACTER_NAMES, write_fake_run


def test_latex_with_special_characters_and_large_tables_compiles_within_page(cli):
    write_special_character_runs(dataset=f"{SPECIAL_CHARACTER_NAMES[3]}.toml")
    for index in range(90):
        write_fake_run(loss=f"loss{index}", classes=[f"c{n}" for n in range(30)], provenance={"data": "wide"})
    write_fake_run(loss="１", model="long " * 40 + "a/path" * 20, provenance={"data": "odd"})  # noqa: RUF001
    Path("runs/unfinished").mkdir()
    for index in range(30):
        pending_record = f'{{"format": 1, "status": "skipped", "reason": "{index} {"because " * 30}"}}'
        Path(f"runs/unfinished/{index}.json").write_text(pending_record)
    cli("report --title", SPECIAL_CHARACTER_NAMES[4])

    arguments = [require_executable("pdflatex"), "-halt-on-error", "-no-shell-escape", "leaderboard.tex"]
    process = subprocess.run(arguments, cwd="report", stdin=subprocess.DEVNULL, capture_output=True, check=False)

    assert process.returncode == 0, process.stdout[-600:]
    assert b"Overfull" not in process.stdout
    text = subprocess.check_output([require_executable("pdftotext"), "report/leaderboard.pdf", "-"], text=True)
    for expected in (r"\input{/x} 100%", "[U+9053]", "loss89", "c29"):
        assert expected in text
