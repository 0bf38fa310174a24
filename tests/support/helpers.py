import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely
from PIL import Image
from rasterio import Affine

from rslossbench import Dataset, Scene, Source, builtin
from rslossbench.data.io.gdal import open_gdal_dataset
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.resolve import open_dataset
from rslossbench.data.splits.images import assign_splits

CLASSES = ["background", "building", "road"]
FULL_LABELS = dict(enumerate(CLASSES))

parametrize_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

BUILT_IN_LOSSES = []
builtin.register_losses(lambda name, *_, **__: BUILT_IN_LOSSES.append(name))


def write_distribution(site, name, module, source=None):
    """Write a plugin package's metadata as pip does, so that the real entry-point lookup finds it."""
    (info := site / f"{name.replace('-', '_')}-1.0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[rslossbench]\n{name} = {module}\n")
    if source is not None:
        (site / f"{module}.py").write_text(source)


def run_cli_process(*args, python_options=()):
    """Run the command line in a subprocess."""
    arguments = [sys.executable, *python_options, "-m", "rslossbench", *map(str, args)]
    return subprocess.run(arguments, capture_output=True, text=True, check=False)


def start_cli_process(*args, **options):
    """Start the command line in a subprocess."""
    arguments = [sys.executable, "-m", "rslossbench", *map(str, args)]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(0.02)


def get_run_artifacts(results):
    """Return the ids, metrics and weights, which must not depend on the executor."""
    return [(run["id"], run["metrics"], Path(run["path"], "weights.safetensors").read_bytes()) for run in results]


def read_environment(result):
    return json.loads(Path(result["path"], "environment.json").read_text())


def read_losses(result):
    """Return the mean losses of a run's learning curve."""
    return [float(row["loss"]) for row in csv.DictReader(Path(result["path"], "curves.csv").read_text().splitlines())]


def require_executable(name):
    """Return the path of a program, or skip the test. CI installs them all."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on the PATH")
    return path


def make_block_mask(rng, shape, count=3, size=4):
    """Return a class map of random squares."""
    coarse = rng.integers(count, size=(-(-shape[0] // size), -(-shape[1] // size)), dtype=np.uint8)
    return coarse.repeat(size, axis=0).repeat(size, axis=1)[: shape[0], : shape[1]]


def make_separable_scene(name, rng, shape=(40, 48)):
    """Return a scene in which each class is bright in a different band."""
    mask = make_block_mask(rng, shape)
    image = np.eye(3)[mask] * 150 + rng.integers(60, size=(*shape, 3))
    return Scene(name, {"rgb": image.astype(np.uint8)}, mask)


def make_training_data(image, mask, labels=None, classes=CLASSES):
    """Return the training data of a dataset that has one scene."""
    source = Source("only", "train", [Scene("scene", {"rgb": image}, mask)], labels or FULL_LABELS)
    return LoadedDataset(Dataset(classes, [source]), ["rgb"]).training_data


UTM = "EPSG:32633"
EAST, NORTH = 500_000, 5_000_000


def make_georeference(left=0, top=0, size=1.0):
    """Return a georeference whose corner is that many meters east and south of a fixed point."""
    return {"crs": UTM, "transform": Affine(size, 0, EAST + left, 0, -size, NORTH - top)}


def write_raster(path, pixels, driver="GTiff", **profile):
    """Save [H, W] or [H, W, bands] in the format that the suffix names."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".png", ".jpg") and driver == "GTiff":
        Image.fromarray(pixels).save(path, **profile)
        return
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    shape = dict(zip(("count", "height", "width"), planes.shape, strict=True))
    with open_gdal_dataset(path, "w", driver=driver, dtype=planes.dtype, **shape, **profile) as file:
        file.write(planes)


def read_raster(path):
    with open_gdal_dataset(Path(path)) as file:
        return file.read().squeeze()


def write_vectors(path, geometries, crs=UTM, layer=None, **fields):
    columns = [np.array(values, dtype=object if isinstance(values[0], str) else None) for values in fields.values()]
    geometry_type = geometries[0].geom_type if str(path).endswith(".shp") else "Unknown"
    encoded = shapely.to_wkb(np.array(geometries, dtype=object))
    pyogrio.raw.write(str(path), encoded, columns, list(fields), crs=crs, geometry_type=geometry_type, layer=layer)


def make_box(left, top, right, bottom):
    """Return a rectangle in meters east and south of the fixed point."""
    return shapely.box(EAST + left, NORTH - bottom, EAST + right, NORTH - top)


def _format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(key))} = {_format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def write_dataset_file(*sources, classes=CLASSES, **keys):
    lines = [f"{key} = {_format_toml(value)}" for key, value in {"classes": classes, **keys}.items()]
    for source in sources:
        lines += ["[[source]]", *(f"{key} = {_format_toml(value)}" for key, value in source.items())]
    Path("d.toml").write_text("\n".join(lines))
    return "d.toml"


def load_dataset(*sources, **keys):
    dataset = assign_splits(open_dataset(write_dataset_file(*sources, **keys), {}, None))
    return LoadedDataset(dataset, dataset.modalities)


def load_single_scene(source, **keys):
    """Return the training pixels and plain labels of a source with one scene."""
    [train] = load_dataset({"split": "train", **source}, **keys).get_labelled_sources("train")
    [scene] = train.scenes
    return scene.imagery[:, :], train.label_table.plain[scene.codes[:, :]]


def write_separable_source(name, seeds, split=None, convert=lambda image: image, shape=(40, 48), **profile):
    """Write separable scenes that do not overlap, and return their entry for a dataset file."""
    for seed in seeds:
        scene = make_separable_scene("", np.random.default_rng(seed), shape)
        write_raster(
            f"{name}/img/{seed}.tif", convert(scene.images["rgb"]), **{**make_georeference(1000 * seed), **profile}
        )
        write_raster(f"{name}/gt/{seed}.png", scene.mask)
    entry = {"name": name, "images": f"{name}/img/*.tif", "masks": f"{name}/gt/*.png", "labels": FULL_LABELS}
    return {**entry, "split": split} if split else entry


FAST_RUN_OPTIONS = "--model pixel --steps 40 --batch-size 4 --crop 16 --lr 0.1"
