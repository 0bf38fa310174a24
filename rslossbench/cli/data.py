"""The `data` commands."""

import json
import shutil
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from rslossbench._utils.filesystem import expand_user, get_cache_directory
from rslossbench._utils.text import format_count
from rslossbench.cli.options import add_options, dataset_set_option, json_option
from rslossbench.errors import UserError
from rslossbench.reporting.tables import Table
from rslossbench.reporting.terminal import create_console, print_table
from rslossbench.split_spec import STANDARD_SPLIT

_PATH = click.Path(path_type=Path)


@click.group("data")
def data_commands() -> None:
    """Describe, check and download datasets. D is a name or a dataset file."""


@data_commands.command("init")
@click.argument("directory", type=_PATH)
@click.option("-o", "--out", "output_path", type=_PATH, help="Default: dataset.toml in DIRECTORY.")
def init_command(directory: Path, output_path: Path | None) -> None:
    """Generate a dataset file from the images, masks and vectors in DIRECTORY."""
    from rslossbench.data.dataset_file.drafting.generate import generate_dataset_file

    output_path = output_path or directory / "dataset.toml"
    click.echo(generate_dataset_file(directory, output_path))
    click.echo(f"Wrote {output_path}. Name its labels, then check it with `rslossbench data inspect`.", err=True)


@data_commands.command("inspect")
@click.argument("dataset", metavar="D")
@click.option("--sheet", "sheet_path", type=_PATH, help="The contact sheet to write. Default: NAME-sheet.png.")
@click.option("--overwrite", is_flag=True, help="Also replace a sheet that was edited, or is of another dataset.")
@add_options("modalities", "data_dir")
@dataset_set_option
@json_option
def inspect_command(as_json: bool, sheet_path: Path | None, overwrite: bool, **options: Any) -> None:
    """Read every file, count each source's labels, and overlay some on their images."""
    from rslossbench._utils.ownership import OutputConflictError, PngOutput, get_relative_path
    from rslossbench._utils.progress import ProgressReporter
    from rslossbench.data.resolve import is_dataset_file
    from rslossbench.inspection import inspect_dataset
    from rslossbench.runs.request import GridRequest

    name, is_default_path = options["dataset"], sheet_path is None
    sheet_path = sheet_path or Path(f"{_get_sheet_stem(name)}-sheet.png")
    if sheet_path.suffix.lower() != ".png":
        raise UserError(f"The contact sheet is a PNG file, so --sheet must end in .png, unlike {sheet_path}.")
    owner = get_relative_path(expand_user(name), sheet_path.parent) if is_dataset_file(name) else name.lower()
    sheet = PngOutput(sheet_path, {"dataset": owner})
    if not is_default_path:
        sheet.validate_replaceable(overwrite)
    with redirect_stdout(sys.stderr), ProgressReporter() as reporter:
        dataset, modalities = GridRequest.parse(**options).open_single_dataset()
        summary, png = inspect_dataset(dataset, modalities, reporter.update_stage)
    try:
        sheet.write(png, overwrite)
    except OutputConflictError as error:  # the summary is still valid
        click.echo(error, err=True)
        sheet_path = None
    if as_json:
        click.echo(json.dumps({**summary, "sheet": sheet_path and str(sheet_path)}, indent=1))
        return
    console = create_console()
    console.print(f"Classes: {', '.join(summary['classes'])}{' (synthetic data)' if summary['synthetic'] else ''}")
    for source in summary["sources"]:
        _print_source(source)
    console.print("", *summary["notes"], f"Contact sheet: {sheet_path or 'not written'}", sep="\n", soft_wrap=True)


def _get_sheet_stem(dataset_name: str) -> str:
    """Return "town" for town.toml, "town-build" for town.py:build, and "torchgeo-PASTIS" for torchgeo:PASTIS."""
    return "-".join(Path(part).stem for part in Path(dataset_name).name.split(":"))


def _print_source(source: Mapping[str, Any]) -> None:
    images = format_count(source["images"], "image")
    if empty_count := source["images_without_foreground"]:
        images += f", {empty_count:,} of them with no foreground"
    modalities = source["modalities"]
    bands = " + ".join(f"{count} ({name})" if len(modalities) > 1 else str(count) for name, count in modalities.items())
    pixel_size = f", {source['pixel_size_m']:.3g} m" if source["pixel_size_m"] else ""
    lines = [f"{images}; bands: {bands}, {'/'.join(source['dtypes'])}{pixel_size}"]
    lines.append(f"Annotates: {', '.join(source['annotates'])}")
    for split, counts in source["splits"].items():
        extent = ("blocks of " if counts["in_blocks"] else "") + format_count(len(counts["images"]), "image")
        lines.append(f"{split}: {counts['pixels']:,} pixels in {extent}")
    console = create_console()
    console.print(f"\n{source['name']}", style="bold")
    console.print(*lines, sep="\n", soft_wrap=True)
    total = sum(source["pixels"].values())
    rows = [(name, f"{count:,}", f"{count / total:.1%}") for name, count in source["pixels"].items()]
    print_table(Table.from_text(["label", "pixels", "fraction"], rows, first_numeric_column=1))


@data_commands.command("fetch")
@click.argument("dataset", metavar="D")
@add_options("data_dir")
@dataset_set_option
def fetch_command(**options: Any) -> None:
    """Download and extract a named dataset, or those that a dataset file names."""
    from rslossbench.data.io.raster import MissingRaster
    from rslossbench.data.resolve import is_dataset_file
    from rslossbench.registry.import_path import is_torchgeo_dataset
    from rslossbench.runs.request import GridRequest

    has_download_option = any(text.startswith("dataset.download=") for text in options["set"])
    if is_torchgeo_dataset("dataset", options["dataset"]) and not has_download_option:
        options["set"] = (*options["set"], "dataset.download=true")
    dataset, _ = GridRequest.parse(**options).open_single_dataset()
    for image in (image for source in dataset.sources for image in source.scenes[0].images.values()):
        if isinstance(image, MissingRaster) and not is_dataset_file(options["dataset"]):
            raise UserError(image.error_message)
    if dataset.lacks_standard_split and dataset.recipe.split == STANDARD_SPLIT:
        raise UserError(dataset.lacks_standard_split)
    image_count = sum(len(source.scenes) for source in dataset.sources)
    click.echo(f"{options['dataset']} is ready: {format_count(image_count, 'image')}.")


@data_commands.command("clear-cache")
def clear_cache_command() -> None:
    """Delete decoded scenes and cached checksums. Downloads and runs are kept."""
    directory = get_cache_directory()
    byte_count = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
    if directory.exists():
        shutil.rmtree(directory)
    click.echo(f"Freed {byte_count / 1e9:,.1f} GB in {directory}.")
