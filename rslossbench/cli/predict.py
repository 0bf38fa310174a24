"""The `predict` command."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from rslossbench.api.predict import predict
from rslossbench.cli.options import add_options, json_option
from rslossbench.reporting.tables import Table
from rslossbench.reporting.terminal import print_table
from rslossbench.storage.layout import CONFIG_FILE, WEIGHTS_FILE

_AREA_UNITS = (("km²", 1e6, 1e8), ("ha", 1e4, 1e6), ("m²", 1, 0))  # the name, its size, and the smallest total in m²
_PATH = click.Path(path_type=Path, readable=False)


@click.command("predict")
@click.argument("arguments", metavar="RUN_DIR... IMAGE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--out",
    required=True,
    multiple=True,
    type=_PATH,
    help="A .tif file, a .gpkg file for polygons, or a directory for one .tif per image. Repeat it for both formats.",
)
@click.option(
    "--method",
    metavar="NAME|best",
    help="Average all seeds of this method in a directory of runs. best has the highest validation score.",
)
@click.option("--tta", is_flag=True, help="Average the eight flips and rotations of the imagery.")
@click.option(
    "--smoothing",
    metavar="none|gaussian:R|guided:R",
    help="Filter the class probabilities within R pixels. Default: as in the run.",
)
@click.option(
    "--model",
    multiple=True,
    metavar="FILE.py:NAME",
    help="The run's own model, if its file has moved or changed, or was never used on this machine.",
)
@click.option("--cog/--no-cog", default=None, help="Write Cloud Optimized GeoTIFFs. Default: only for a mosaic.")
@click.option("--min-area-m2", type=float, default=0, metavar="AREA", help="Omit smaller polygons.")
@click.option("--keep-background", is_flag=True, help="Also write polygons of the background class.")
@click.option("--probabilities", type=_PATH, help="Also write each class's probability, to this file or directory.")
@click.option("--like", metavar="SOURCE", help="Read the images as this source of the run's dataset was read.")
@click.option("--bands", multiple=True, metavar="3,2,1", help="The bands to use, by name or numbered from 1.")
@click.option("--nodata", multiple=True, metavar="VALUE", help="The value that marks missing data.")
@click.option("--alpha/--no-alpha", default=None, help="Whether the last band is transparency.")
@click.option("--scale", multiple=True, metavar="FACTOR", help="Converts the values to the training imagery's units.")
@click.option("--offset", multiple=True, metavar="VALUE", help="Is added after scaling, instead of the file's offset.")
@click.option("--orientation", multiple=True, metavar="apply|ignore", help="What to do with an orientation tag.")
@click.option("--pixel-size-m", type=click.FloatRange(1e-6, 1e6), help="For an image without a georeference.")
@click.option("--bands-first/--bands-last", default=None, help="For an array whose axis order is ambiguous.")
@click.option("--tile-scheme", type=click.Choice(["xyz", "tms", "none"]), help="For z/x/y tiles. Default: detect.")
@click.option(
    "--resample/--no-resample",
    default=None,
    help="Resample to the trained pixel size always, or never. Default: if it differs, unless far coarser.",
)
@click.option(
    "--check-values/--no-check-values",
    default=True,
    help="Whether to reject values in other units than the training imagery's. Default: reject.",
)
@click.option("--overwrite", is_flag=True, help="Also replace files that were edited, or are of another run or image.")
@add_options("device")
@json_option
def predict_command(arguments: Sequence[str], device: str | None, as_json: bool, **options: Any) -> None:
    """Predict class maps or polygons for images of any size, and print the area of each class.

    A map is a GeoTIFF of class indices on its image's grid, with 255 where the image has no data.
    Several images form one mosaic, unless -o is a directory. Several runs are averaged. IMAGE is a
    file, a directory or a glob, whose band files are stacked by name, or a comma-separated list of band files.
    For a run with several modalities, write hsi=FILE lidar=FILE, and likewise --bands
    hsi=1-30. Images are read as the run's dataset was, unless an option overrides that.
    """
    runs = [arguments[0], *takewhile(_is_run_directory, arguments[1:])]
    if not (images := arguments[len(runs) :]):
        raise click.UsageError("Missing argument 'IMAGE...'.")
    with redirect_stdout(sys.stderr):
        result = predict(runs, images, device=device or "auto", **options)
    paths = list(map(str, result))
    if as_json:
        click.echo(json.dumps({"paths": paths, "runs": list(map(str, result.runs)), "areas": result.areas}, indent=1))
        return
    print_table(_build_area_table(result.areas))
    is_directory = len(paths) > len(options["out"])
    click.echo(f"Wrote {len(paths)} maps to {options['out'][0]}" if is_directory else f"Wrote {' and '.join(paths)}")


def _is_run_directory(argument: str) -> bool:
    # Not CONFIG_FILE alone, which a directory of images may have too.
    return all(os.path.exists(Path(argument, name)) for name in (CONFIG_FILE, WEIGHTS_FILE))  # noqa: PTH110


def _build_area_table(areas: Sequence[Mapping[str, Any]]) -> Table:
    """Return the pixels, area and share of each class, in the unit that suits the total area."""
    headers = ["class", "pixels", "share"]
    rows = [[area["class"], f"{area['pixels']:,}", f"{area['share']:.2%}"] for area in areas]
    if areas[0]["area_m2"] is not None:
        total_m2 = sum(area["area_m2"] for area in areas)
        unit, unit_m2 = next((unit, size) for unit, size, min_total in _AREA_UNITS if total_m2 >= min_total)
        headers.insert(2, f"area ({unit})")
        for row, area in zip(rows, areas, strict=True):
            row.insert(2, f"{area['area_m2'] / unit_m2:,.2f}")
    return Table.from_text(headers, rows, first_numeric_column=1)
