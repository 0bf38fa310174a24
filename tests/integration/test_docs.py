import re
import subprocess
import sys
from pathlib import Path

import pytest
import rasterio

import rslossbench

from helpers import write_distribution

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def read_python_examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "CONTRIBUTING.md" and read_python_examples(page)],
    ids=lambda page: page.name,
)
def test_python_examples_run(page):
    exec(read_python_examples(page), {"__name__": "example"})


def test_capturable_example_passes_check():
    Path("example.py").write_text(read_python_examples(ROOT / "docs/guide/plugins.md"))
    rslossbench.check("example.py:LateBrier")


def test_example_plugin_trains(tmp_path, monkeypatch, run_json):
    write_distribution(tmp_path / "site", "mine", "my_plugin", read_python_examples(ROOT / "docs/guide/plugins.md"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    [result] = run_json("--dataset tiny --labels disjoint --loss brier --set loss.scale=2")
    assert result["metrics"]["miou"] > 0.9


def test_docs_site_builds_strictly(tmp_path):
    """This also validates the site's links and anchors."""
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path / "html"], cwd=ROOT, check=True)
    assert "checkpoint_seconds" in (tmp_path / "html/reference/api.html").read_text(encoding="utf-8")
    assert "--checkpoint-seconds" in (tmp_path / "html/reference/cli.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_outside_docs_site_resolve(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_example_suite_runs(cli):
    text = (ROOT / "docs/guide/suites.md").read_text(encoding="utf-8")
    Path("s.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
    output = cli("bench s.toml --dataset tiny --steps 2").stdout
    assert "the best of 3 on validation" in output
    assert "Our guess (ca < with dice < ce on full labels) under disjoint labels" in output


def test_tutorial_commands_produce_georeferenced_maps(real_data, cli):
    """Runs the documented commands, with fewer steps and no pretrained weights."""
    text = (ROOT / "docs/guide/tutorial.md").read_text(encoding="utf-8")
    Path("samples").symlink_to(real_data("spacenet-samples"))
    Path("town.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
    output = ""
    for line in re.findall(r"^rslossbench (.*)", text, re.MULTILINE):
        args = [str(next(Path().glob(token))) if "*" in token else token for token in line.split()]
        overrides = ["--steps", "2", "--crop", "64", "--weights", "none"] if args[0] == "run" else []
        command_output = cli("", *args, *overrides).stdout
        output += command_output
    assert "33,818" in output
    assert "56,416" in output
    assert "mIoU" in command_output  # of `evaluate`
    for name in ("sample_geotiff.tif", "road_mask_input.tif"):
        with rasterio.open(f"samples/{name}") as image, rasterio.open(f"maps/{name}") as class_map:
            assert (class_map.crs, class_map.transform, class_map.shape) == (image.crs, image.transform, image.shape)
