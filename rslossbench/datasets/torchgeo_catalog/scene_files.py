"""Lists the files of the georeferenced datasets, which are read without torchgeo.

torchgeo would reproject them to one CRS, and merge overlapping scenes of different dates with their masks.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rslossbench.datasets.torchgeo_catalog.entry import SceneFiles
from rslossbench.errors import UserError

_ROAD_WIDTH_M = 4.0
_LAND_COVER_LAYER = "lc"
_LABEL_LAYER_PREFIXES = ("nlcd", "prior")


def describe_scene(images: Mapping[str, Any], labels: Any, name: str = "", **fields: Any) -> SceneFiles:
    """Return the JSON description of a scene, or raise `UserError` if one of its files is missing.

    Args:
        images: The paths of the files to stack, by band name.
        labels: The path of the mask or of the vector file.
        name: The scene's name. The default is the stem of the first image.
        **fields: "reading", the arguments of `Reading`, and for a vector file "width_m", the width of its lines.
    """
    paths = [Path(path) for path in (*images.values(), labels)]
    if missing_path := next((path for path in paths if not path.is_file()), None):
        raise UserError(f"{missing_path} is missing. Unpack the dataset again.")
    images = {band: str(path) for band, path in images.items()}
    return {"name": name or paths[0].stem, "images": images, "labels": str(labels), **fields}


def _list_paths(dataset: Any) -> list[Path]:
    return sorted(map(Path, dataset.index.filepath))


def _get_band_paths(dataset: Any, path: Path) -> dict[str, str]:
    return {band: dataset._update_filepath(band, str(path)) for band in dataset.bands}


def iter_cloud_scenes(dataset: Any) -> Iterator[SceneFiles]:
    """Yield the scenes of L7Irish or L8Biome, each of which has its own directory."""
    masks = {path.parent: path for path in _list_paths(dataset.mask)}
    reading = {"bands": [dataset.image.all_bands.index(band) + 1 for band in dataset.image.bands]}
    for path in _list_paths(dataset.image):
        mask = masks.get(path.parent, path.with_name(dataset.mask.filename_glob))
        yield describe_scene({"image": path}, mask, reading=reading)


def iter_flood_scenes(dataset: Any) -> Iterator[SceneFiles]:
    """Yield the tiles of MMFlood. Only some have a hydrography map."""
    layers = ["s1_raw", *["DEM"] * dataset.include_dem, *["hydro"] * dataset.include_hydro]
    for mask in _list_paths(dataset.mask):
        images = {layer: mask.parents[1] / layer / mask.name for layer in layers}
        if "hydro" not in images or images["hydro"].exists():
            yield describe_scene(images, mask)


def iter_landcoverai_scenes(dataset: Any) -> Iterator[SceneFiles]:
    """Yield the orthophotos of LandCoverAIGeo."""
    for path in _list_paths(dataset):
        yield describe_scene({"image": path}, path.parents[1] / "masks" / path.name)


def iter_agrifieldnet_scenes(dataset: Any) -> Iterator[SceneFiles]:
    """Yield the chips of AgriFieldNet that have training labels."""
    images = {path.stem.split("_")[-3]: path for path in _list_paths(dataset.image)}
    for mask in _list_paths(dataset.mask):
        *_, split, chip = mask.stem.split("_")
        if split == "train":
            if chip not in images:
                raise UserError(f"{mask} has no imagery. Unpack the dataset again.")
            yield describe_scene(_get_band_paths(dataset.image, images[chip]), mask, chip)


def iter_south_africa_scenes(dataset: Any) -> Iterator[SceneFiles]:
    """Yield the first July image of each training chip of SouthAfricaCropType."""
    directory = Path(dataset.paths, "train")
    paths = [path for path in _list_paths(dataset) if path.is_relative_to(directory)]
    for chip, path in {path.name.partition("_")[0]: path for path in reversed(paths)}.items():
        yield describe_scene(_get_band_paths(dataset, path), directory / "labels" / f"{chip}.tif", chip)


def iter_iobench_scenes(dataset: Any) -> Iterator[SceneFiles]:
    """Yield the Landsat scene of IOBench, with the Cropland Data Layer as its mask."""
    for path in _list_paths(dataset.landsat):
        yield describe_scene(_get_band_paths(dataset.landsat, path), _list_paths(dataset.cdl)[0])


def iter_layer_scenes(dataset: Any, directory: str = "", label_layers: Sequence[str] = ()) -> Iterator[SceneFiles]:
    """Yield the tiles of ChesapeakeCVPR or EnviroAtlas. `label_layers` are further layers that are not imagery."""
    layers = [layer for layer in dataset.layers if layer != _LAND_COVER_LAYER]
    if not layers or any(layer.startswith((*_LABEL_LAYER_PREFIXES, *label_layers)) for layer in layers):
        raise UserError(f"dataset.layers must list imagery, and no labels other than 'lc', unlike {dataset.layers}.")
    for _, row in dataset.index.iterrows():
        paths = {layer: Path(dataset.root, directory, row[layer]) for layer in (*layers, _LAND_COVER_LAYER)}
        mask = paths.pop(_LAND_COVER_LAYER)
        yield describe_scene(paths, mask)


def iter_spacenet_scenes(dataset: Any) -> Iterator[SceneFiles]:
    """Yield the chips of a SpaceNet challenge. torchgeo would rasterize a road one pixel wide."""
    width_m = _ROAD_WIDTH_M if "roads" in dataset.dataset_id else None
    for image, geojson in zip(dataset.images, dataset.masks, strict=True):
        # The chips are padded with zeros, but the files have no nodata value.
        yield describe_scene({"image": image}, geojson, reading={"nodata": 0}, width_m=width_m)
