import random
from types import SimpleNamespace

import pytest

from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.reporting.latex_text import escape_latex
from rslossbench.reporting.row_columns import has_mixed_hardware
from rslossbench.reporting.score_columns import ScoreColumns
from rslossbench.reporting.tables import build_table


@pytest.mark.parametrize("is_percent", [False, True])
def test_build_table_marks_the_best_printed_values_of_each_group(is_percent):
    rng, column = random.Random(0), ScoreColumns(ScoreFormat(is_percent)).make_summary_column("miou")
    for _ in range(200):
        rows = [
            SimpleNamespace(miou=rng.uniform(0.5, 0.503), group=rng.choice([0, 1, None]), collapse=rng.random() < 0.2)
            for _ in range(rng.randint(1, 7))
        ]
        table = build_table([column], rows, get_group=lambda row: row.group)
        for row, [cell] in zip(rows, table.rows, strict=True):
            group = [other for other in rows if other.group == row.group]
            is_beaten = any(round(other.miou, 3) > round(row.miou, 3) for other in group if not other.collapse)
            assert cell.is_best == (row.group is not None and len(group) > 1 and not row.collapse and not is_beaten)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[-1.0, +2.5]", "{[}$-$1.0, +2.5]"),
        ("-1.0 [-2.0, +0.5]", "$-$1.0 [$-$2.0, +0.5]"),
        ("2020-01", "2020-01"),
        ("corn-notill", "corn-notill"),
        ("λ=1", r"$\lambda$=1"),
        ("*a--b 'c'", "{*}a{-}-b `c'"),
        (r"a_b<\x>", r"a\_b\textless{}\textbackslash{}x\textgreater{}"),
    ],
)
def test_escape_latex_prints_text_literally(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.parametrize(("device", "expected"), [("cpu", True), ("cuda:0", False)])
def test_has_mixed_hardware_counts_threads_only_on_cpu(device, expected):
    runs = [SimpleNamespace(environment={"device": device, "threads": thread_count}) for thread_count in (1, 2)]
    assert has_mixed_hardware([SimpleNamespace(runs=runs)]) is expected
