import re
import shlex
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely

from helpers import make_box, make_georeference, require_executable, write_dataset_file, write_raster, write_vectors

TUTORIAL = Path(__file__).parents[2] / "docs/guide/paper.md"
BENCH_OVERRIDES = "--dataset dubai.toml --steps 30 --crop 32 --batch-size 4 --trials 2 --seed 0,1"


def write_synthetic_data():
    """Write dubai.toml and four tiles of a scene with bright 12 m squares, and return the squares."""
    image = np.random.default_rng(0).normal(80, 10, (256, 256, 3)).astype(np.uint8)
    corners = list(product(range(8, 244, 28), repeat=2))
    for left, top in corners:
        image[top : top + 12, left : left + 12] += 100
    for left, top in product((0, 128), repeat=2):  # the tile edges cut a row and a column of squares
        tile = image[top : top + 128, left : left + 128]
        write_raster(f"tiles/{left}-{top}.tif", tile, **make_georeference(left, top))
    footprints = [make_box(left, top, left + 12, top + 12) for left, top in corners]
    write_raster("scene.tif", image, **make_georeference())
    write_vectors("buildings.geojson", footprints)
    source = {"images": {"rgb": "scene.tif"}, "vectors": [{"path": "buildings.geojson", "label": "building"}]}
    Path(write_dataset_file(source, classes=["background", "building"])).rename("dubai.toml")
    return footprints


def test_tutorial_goes_from_own_code_to_compiled_paper_and_geopackage(cli, monkeypatch):
    pdflatex, pdftotext = require_executable("pdflatex"), require_executable("pdftotext")
    monkeypatch.setenv("RSLOSSBENCH_MAX_FIGURES", "3")
    footprints, text = write_synthetic_data(), TUTORIAL.read_text(encoding="utf-8")
    for filename, content in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', text, re.DOTALL):
        Path(filename).write_text(content)

    outputs = {}
    for line in "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).splitlines():
        program, *args = shlex.split(line)
        if program == "pdflatex":
            outputs[program] = subprocess.check_output([pdflatex, "-halt-on-error", *args], stdin=subprocess.DEVNULL)
        else:
            outputs[args[0]] = cli("", *args, *(BENCH_OVERRIDES.split() if args[0] == "bench" else [])).stdout

    assert "loss.edge_weight" in outputs["bench"]
    assert re.findall(rb"Overfull.*|undefined.*", outputs["pdflatex"]) == []
    paper_text = " ".join(subprocess.check_output([pdftotext, "paper.pdf", "-"], text=True).split())
    for phrase in ("Table 1 compares", "(ours)", "±", "2 trials", "mIoU on validation crops"):
        assert phrase in paper_text
    metadata, _, geometries, values = pyogrio.raw.read("map.gpkg")
    fields, polygons = dict(zip(metadata["fields"], values, strict=True)), shapely.from_wkb(geometries)
    assert shapely.is_valid(polygons).all()
    assert set(fields["class"]) == {"building"}
    assert np.allclose(fields["area_m2"], shapely.area(polygons))
    assert len(polygons) == len(footprints)
    predicted, expected = shapely.union_all(polygons), shapely.union_all(footprints)
    assert predicted.intersection(expected).area / predicted.union(expected).area > 0.7
    with rasterio.open("map.tif") as class_map:
        assert class_map.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert f"{np.count_nonzero(class_map.read() == 1):,}" in outputs["predict"]
