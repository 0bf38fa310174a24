import json
import re
import statistics
from pathlib import Path

import pytest

import rslossbench
from rslossbench.datasets.indian_pines import CLASSES as INDIAN_PINES_CLASSES

from report_helpers import write_fake_run, write_fake_seed_runs
from table_helpers import parse_latex_rows, read_paper_table, write_suite_record

MANY_CLASSES = ["background", *(f"c{index}" for index in range(16))]


def read_scores(paths, key="miou"):
    return [json.loads((path / "metrics.json").read_text())["test"][key] for path in paths]


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def two_methods():
    return {loss: write_fake_seed_runs(model="unet", loss=loss, test=test) for loss, test in (("ce", 0.8), ("ca", 0.9))}


def test_paper_table_with_baseline_has_deviation_difference_and_bold_best(cli, two_methods):
    stdout = cli("report --baseline ce").stdout
    code, record = read_paper_table("toytown"), rslossbench.report(baseline="ce").iloc[0]
    rows = parse_latex_rows(code)
    best, baseline = read_scores(two_methods["ca"]), read_scores(two_methods["ce"])
    assert rows["Method"] == ["building", "road", "mIoU", "Δ mIoU", "95% CI"]
    assert rows["unet · ca"][2:] == [
        f"*{statistics.fmean(best):.3f}* ± {statistics.stdev(best):.3f}",
        f"{statistics.fmean(best) - statistics.fmean(baseline):+.3f}",
        f"[{record.baseline_difference_low:+.3f}, {record.baseline_difference_high:+.3f}]",
    ]
    assert rows["unet · ce"][2:4] == [
        f"{statistics.fmean(baseline):.3f} ± {statistics.stdev(baseline):.3f}",
        "baseline",
    ]
    assert (record.baseline_difference_low, record.baseline) == (
        pytest.approx(-rslossbench.report().difference_high[1]),
        "unet · ce",
    )
    for expected in (r"\label{tab:toytown}", "standard split", "over 3 seeds (0, 1, 2)", "Test results"):
        assert expected in code
    assert "LaTeX table: report/table-toytown.tex" in stdout


def test_report_with_percent_scales_all_formats_except_csv(cli, two_methods):
    cli("report --percent")
    mean = statistics.fmean(read_scores(two_methods["ca"]))
    for name in ("index.html", "leaderboard.md", "leaderboard.tex", "table-toytown.tex"):
        text = Path("report", name).read_text(encoding="utf-8")
        assert f"{100 * mean:.1f}" in text
        assert "in percent" in text
        assert name == "index.html" or f"{mean:.3f}" not in text
    assert f",{mean}," in Path("report/leaderboard.csv").read_text(encoding="utf-8")


def test_paper_table_with_blocks_bolds_within_each_and_never_published_rows(cli):
    runs = {
        "z": [write_fake_run(loss="ce", labels="disjoint", test=0.7)],
        "a": [write_fake_run(loss="ca", labels="disjoint", test=0.8)],
        "full": [write_fake_run(loss="ce", test=0.9)],
    }
    published = {"source": "Doe 2020", "rows": [{"method": "a", "labels": "shared", "miou": 0.999}]}
    write_suite_record(runs, published=published, table_options={"baseline": ["z"]})
    cli("report")
    code = read_paper_table("s-toytown")
    rows = parse_latex_rows(code)
    assert list(rows) == ["Method", "z", "a", "full", "a (shared labels)"]
    assert [name for name, cells in rows.items() if "*" in "".join(cells)] == ["a"]
    assert (rows["a (shared labels)"], rows["full"][-1]) == (["--", "--", "0.999", "", ""], "")
    assert "images only" in rows["a"][-1]
    for expected in ("disjoint labels", "full labels", "Published, not measured here", "Doe 2020", "a single run"):
        assert expected in code


def test_paper_table_with_collapsed_best_row_bolds_the_next(cli):
    write_fake_run(model="sound", loss=None, test=0.6)
    path = write_fake_run(model="flooding", loss=None, test=0.9) / "metrics.json"
    metrics = json.loads(path.read_text())
    edit_json(path, test=metrics["test"] | {"confusion": [[0, 0, 1200]] * 3})
    cli("report")
    rows = parse_latex_rows(read_paper_table())
    assert all(cell.startswith("*") for cell in rows["sound"])
    assert not any("*" in cell for cell in rows[r"flooding$^\dagger$"])
    assert r"$^\dagger$Collapsed" in read_paper_table()


def test_paper_table_of_synthetic_validation_runs_says_so(cli):
    edit_json(write_fake_run(test=None) / "config.json", synthetic=True)
    cli("report")
    assert "Validation only (not test results) on toytown (synthetic data)" in read_paper_table("toytown-validation")


@pytest.mark.parametrize(
    ("classes", "option", "expected_corner"),
    [(MANY_CLASSES, "auto", "Class"), (MANY_CLASSES[:8], "columns", "Method"), (MANY_CLASSES[:3], "rows", "Class")],
)
def test_report_class_layout_orients_paper_and_markdown_tables(cli, classes, option, expected_corner):
    paths = [
        write_fake_run(model=model, loss=None, classes=classes, test=test) for model, test in (("a", 1), ("b", 0.8))
    ]
    cli("report --class-layout", option)
    rows = parse_latex_rows(read_paper_table())
    expected_iou = f"{read_scores(paths, 'iou')[1]['c1']:.3f}"
    assert next(iter(rows)) == expected_corner
    assert (rows["c1"] if expected_corner == "Class" else [rows["a"][1], rows["b"][1]]) == ["*1.000*", expected_iou]
    markdown = Path("report/leaderboard.md").read_text(encoding="utf-8")
    assert (f"| c1 | **1.000** | {expected_iou} |" in markdown) is (expected_corner == "Class")


def test_paper_table_of_seven_methods_on_indian_pines_is_one_float(cli):
    methods = ["nearest-label", "svm", "svm with context", "elm", "cocnn", "cascaded-attention", "profile-net"]
    for method in methods:
        write_fake_seed_runs((0, 1), model=method, loss=None, classes=INDIAN_PINES_CLASSES)
    cli("report --rank-by oa --baseline svm")
    code = read_paper_table()
    assert code.count(r"\begin{table*}") == 1
    assert len(parse_latex_rows(code)["OA"]) == len(methods)


def test_report_with_plugin_metric_keeps_its_unit_and_bolds_only_boundary_iou(cli):
    for model, value in (("a", 0.25), ("b", 0.5)):
        path = write_fake_run(model=model, loss=None) / "metrics.json"
        extra = {"boundary-iou": value, "distance": value}
        scores = json.loads(path.read_text())["test"] | {"extra": extra}
        edit_json(path, test=scores, extra_basis={"test": {name: {} for name in extra}})
    cli("report --percent")
    rows = parse_latex_rows(read_paper_table())
    assert (rows["a"][-2:], rows["b"][-2:]) == (["25.0", "0.250"], ["*50.0*", "0.500"])


def test_report_with_selected_columns_shows_them_and_prefers_fewer_parameters():
    paths = [write_fake_run(model=model, loss=None) for model in "ab"]
    for path, count in zip(paths, (11_180_000, 999_700), strict=True):
        edit_json(path / "config.json", parameter_count=count)
    dataframe = rslossbench.report(out="report", columns=["mean-f1", "parameters"], class_metric="precision")
    rows, record = parse_latex_rows(read_paper_table()), dataframe.set_index("method").loc["a"]
    assert rows["Method"] == ["building", "road", "mIoU", "mF1", "Parameters"]
    assert (rows["a"][-1], rows["b"][-1]) == ("11.2M", "*1M*")
    assert [rows["a"][index].strip("*") for index in (1, 3)] == [
        f"{record.precision_road:.3f}",
        f"{record.mean_f1:.3f}",
    ]
    page = Path("report/index.html").read_text(encoding="utf-8")
    assert ">mF1<" in page
    assert ">OA<" not in page
    assert f">{record.precision_road:.3f}<" in page


def test_paper_table_of_folds_counts_folds_and_seeds(cli):
    for fold in (1, 2, 3):
        write_fake_seed_runs((0, 1), split=f"kfold:3:{fold}")
    cli("report")
    assert "over 3 folds and 2 seeds (0, 1)" in read_paper_table("toytown-kfold-3")
    assert "over folds and seeds" in Path("report/leaderboard.md").read_text(encoding="utf-8")


def test_paper_table_of_sweep_notes_unequal_budgets_and_edge(cli):
    write_fake_run(model="fixed")
    for lr, val in ((0.001, 0.6), (0.01, 0.7), (0.1, 0.9)):
        write_fake_run(model="swept", lr=lr, val=val)
    cli("report")
    for name in ("index.html", "leaderboard.md", "leaderboard.tex", "table-toytown.tex"):
        text = Path("report", name).read_text(encoding="utf-8")
        assert "Unequal tuning budgets" in text
        assert "the chosen lr, 0.1, is at the upper edge" in text
        assert ("Try larger values" in text) is not name.startswith("table")


def test_report_with_label_uses_it_only_in_latex(cli, two_methods):
    write_suite_record({"a_b": two_methods["ce"]}, table_options={"latex": {"a_b": r"$\alpha<b>$"}})
    cli("report --latex", r"CA=$\mathcal{L}_{ca}$")
    for name in ("table-s-toytown.tex", "leaderboard.tex"):
        code = Path("report", name).read_text(encoding="utf-8")
        assert r"{$\alpha<b>$}" in code
        assert r"unet $\cdot$ $\mathcal{L}_{ca}$" in code
    for name in ("index.html", "leaderboard.md", "leaderboard.csv"):
        assert "\\alpha" not in Path("report", name).read_text(encoding="utf-8")


def test_paper_table_of_code_files_has_no_paths(cli):
    for lr, val in ((0.001, 0.6), (0.01, 0.7), (0.1, 0.9)):
        write_fake_run(model="/my home/net.py:Net", loss="ce+0.5*/my home/loss.py:Focal", lr=lr, val=val)
    write_fake_run(model="unet", loss="/my home/loss.py:Focal")
    cli("report --latex Focal=$F$")
    code = read_paper_table()
    assert set(parse_latex_rows(code)) == {"Method", "Net · ce+0.5*Focal", "unet · $F$"}
    assert "ce+0.5*Focal: the chosen lr" in code
    assert "home" not in code


def test_paper_table_with_equal_names_adds_distinguishing_settings(cli):
    for steps in (100, 200):
        write_fake_run(model="unet", steps=steps)
    cli("report")
    assert set(parse_latex_rows(read_paper_table())) == {"Method", "unet · ca (steps 100)", "unet · ca (steps 200)"}


def test_report_with_more_datasets_keeps_earlier_filename_and_content(cli):
    write_fake_run()
    cli("report")
    expected_code = read_paper_table("toytown")
    for directory in "ab":
        write_fake_run(dataset=f"{directory}/Città.toml", provenance={"data": directory})
    cli("report")
    assert read_paper_table("toytown") == expected_code
    assert len(list(Path("report").glob("table-citta-*.tex"))) == 2


def test_baseline_in_grid_of_models_is_the_row_with_the_same_model():
    for model in ("unet", "fpn"):
        for loss in ("ce", "ca"):
            write_fake_run(model=model, loss=loss)
    write_fake_run(model="other", loss="ca")
    baselines = rslossbench.report(baseline="ce").set_index("method").baseline.dropna().to_dict()
    assert baselines == {f"{model} · {loss}": f"{model} · ce" for model in ("unet", "fpn") for loss in ("ce", "ca")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--baseline", "cee"], "Unknown --baseline 'cee'. Did you mean"),
        (["--latex", "dice=$D$"], "Unknown --latex name 'dice'"),
        (["--latex", "ca"], "Expected NAME=LABEL"),
        (["--latex", "ca=$L"], "unmatched brace or $"),
        (["--latex", "ca=}{"], "unmatched brace or $"),
        (["--latex", "ca=5%"], "has %, which would break the table"),
        (["--latex", r"ca=a\\b"], r"has \\, which would break the table"),
        (["--latex", "ca=\textbf{a}"], "has a control character"),
        (["--columns", "oa,f2"], "--columns: Unknown column 'f2'"),
        (["--class-metric", "dice"], "--class-metric: Unknown metric 'dice'"),
    ],
)
def test_report_with_invalid_table_option_writes_nothing(cli, arguments, message):
    write_fake_run(loss="ce")
    assert message in cli("report", *arguments, status=1).stderr
    assert not Path("report").exists()


def test_report_of_torchgeo_dataset_omits_file_options_from_titles(cli):
    options = {"dataset": {"root": "elsewhere", "download": True, "dates": 3}}
    edit_json(write_fake_run(dataset="torchgeo:PASTIS") / "config.json", given_options=options)
    cli("report")
    assert re.search(r"torchgeo:PASTIS[^,<]*, dates=3", Path("report/index.html").read_text())
    table = Path("report/table-torchgeo-pastis-dates-3.tex").read_text()
    assert "dates=3" in table
    assert "elsewhere" not in table
