import json
import re
import shutil
from pathlib import Path

import pytest

from rslossbench._utils.ownership import MANIFEST_FILE
from rslossbench.visualization import paper

from figure_helpers import assert_fits_page, write_crowded_runs
from report_helpers import write_fake_run

MAX_FIGURES = "RSLOSSBENCH_MAX_FIGURES"


@pytest.fixture
def drawn_figures(monkeypatch):
    """The figures that were drawn. Their files hold their input hash, since matplotlib is slow."""
    figures = []

    def render_figure(figure):
        figures.append(figure)
        return dict.fromkeys(("pdf", "png"), figure.input_hash.encode())

    monkeypatch.delenv(MAX_FIGURES)
    monkeypatch.setattr(paper, "render_figure", render_figure)
    return figures


def list_figure_names():
    return sorted(path.stem for path in Path("report/figures").glob("*.pdf"))


def test_report_with_crowded_leaderboard_links_to_figures_that_fit_page(cli, drawn_figures):
    write_crowded_runs()
    cli("report")
    names = ["heatmap", "time", "loss", "predictions", "errors", *(f"confusion-{n}" for n in "123")]
    expected_paths = {f"figures/toytown-rgb-{name}.{suffix}" for name in names for suffix in ("pdf", "png")}
    assert set(re.findall(r'href="(figures/[^"]+)"', Path("report/index.html").read_text("utf-8"))) == expected_paths
    assert {path.relative_to("report").as_posix() for path in Path("report/figures").iterdir()} == expected_paths
    texts = [assert_fits_page(figure) for figure in drawn_figures]
    assert all(text.endswith("Synthetic data.") for text in texts)
    assert "(collapsed)" in texts[0]
    assert "12 losses and 7 models are shown" in texts[0]
    assert "Crosses are collapsed rows." in texts[1]


def test_report_draws_only_changed_and_missing_figures(cli, drawn_figures):
    write_fake_run(loss="ca", test=0.9)
    cli("report")
    drawn_figures.clear()
    cli("report --title Other")
    assert drawn_figures == []
    Path("report/figures/toytown-rgb-loss.png").unlink()
    cli("report")
    assert [figure.content.title for figure in drawn_figures] == ["Training loss"]
    old_content = Path("report/figures/toytown-rgb-confusion-1.pdf").read_bytes()
    write_fake_run(loss="ca", test=0.8, seed=1)
    cli("report")
    assert Path("report/figures/toytown-rgb-confusion-1.pdf").read_bytes() != old_content


@pytest.mark.usefixtures("drawn_figures")
def test_report_with_edited_figure_writes_nothing_unless_overwrite(cli):
    write_fake_run()
    cli("report")
    (path := Path("report/figures/toytown-rgb-loss.pdf")).write_text("edited")
    assert "loss.pdf was not overwritten: it was modified" in cli("report --title New", status=1).stderr
    assert (path.read_text(), "New" in Path("report/leaderboard.md").read_text("utf-8")) == ("edited", False)
    cli("report --overwrite")
    assert path.read_text() != "edited"


@pytest.mark.usefixtures("drawn_figures")
def test_report_deletes_only_its_unmodified_stale_figures(cli):
    write_fake_run()
    other_run = write_fake_run(labels="shared")
    cli("report")
    Path("report/figures/toytown-rgb-shared-loss.pdf").write_text("edited")
    Path("report/figures/own.pdf").write_text("own")
    manifest = json.loads(Path("report", MANIFEST_FILE).read_text())
    shutil.copy("report/index.html", "outside.html")
    manifest["digests"]["../outside.html"] = manifest["digests"]["index.html"]
    Path("report", MANIFEST_FILE).write_text(json.dumps(manifest))
    shutil.rmtree(other_run)
    cli("report")
    expected_names = ["confusion-1", "loss", "shared-loss"]
    assert list_figure_names() == ["own", *(f"toytown-rgb-{name}" for name in expected_names)]
    assert Path("outside.html").exists()


@pytest.mark.usefixtures("drawn_figures")
def test_figure_names_of_similar_leaderboards_are_distinct_and_portable(cli):
    for dataset in ("a/Städte 1.toml", "a/Stödte_1.toml"):
        write_fake_run(dataset=dataset, provenance={"data": dataset}, split="random:10", test=None)
    cli("report")
    names = [name for name in list_figure_names() if name.endswith("loss")]
    assert len(names) == 2
    assert all(re.fullmatch(r"st-dte-1-rgb-random-10-val-[0-9a-f]+-loss", name) for name in names)


@pytest.mark.usefixtures("drawn_figures")
def test_report_over_figure_limit_says_how_to_raise_it(cli, monkeypatch):
    write_fake_run()
    monkeypatch.setenv(MAX_FIGURES, "1")
    cli("report")
    assert list_figure_names() == ["toytown-rgb-loss"]
    assert f"{MAX_FIGURES}=2 writes them" in Path("report/index.html").read_text("utf-8")
    monkeypatch.setenv(MAX_FIGURES, "-1")
    assert f"{MAX_FIGURES} must be a number of figures, such as 100 or 0, not '-1'" in cli("report", status=1).stderr


def test_report_with_percent_and_latex_label_applies_them_to_figures(cli, drawn_figures):
    write_fake_run(model="my_net", loss="ca", test=1)
    write_fake_run(model="my_net", loss="$ce$", test=0.7)
    cli("report --percent --latex", r"ca=$L_\mathrm{ca}$")
    heatmap_text, time_text = map(assert_fits_page, drawn_figures[:2])
    assert heatmap_text.startswith(r"mIoU (%) by loss and model my_net $L_\mathrm{ca}$ 100.0 $ce$")
    assert re.search(r" 90 100 .* mIoU \(%\) 1 2 1\. my_net \$\\cdot\$ \$L_.* 2\. my_net · \$ce\$", time_text)
