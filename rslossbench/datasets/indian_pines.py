"""Indian Pines, by Baumgardner, Biehl and Landgrebe 2015, doi:10.4231/R7RX991C, CC BY 3.0."""

from dataclasses import replace
from pathlib import Path

from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.spec import PIXEL_RECIPE, Dataset
from rslossbench.datasets._common import find_file, make_scene_sources
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.errors import UserError

CLASSES = (
    *("alfalfa", "corn-notill", "corn-mintill", "corn", "grass-pasture", "grass-trees", "grass-pasture-mowed"),
    *("hay-windrowed", "oats", "soybean-notill", "soybean-mintill", "soybean-clean", "wheat", "woods"),
    *("buildings-grass-trees-drives", "stone-steel-towers"),
)
DOWNLOADS = [
    Download("Indian_pines_corrected.mat", "https://www.ehu.eus/ccwintco/uploads/6/67/Indian_pines_corrected.mat"),
    Download("Indian_pines_gt.mat", "https://www.ehu.eus/ccwintco/uploads/c/c4/Indian_pines_gt.mat"),
]


def indian_pines(root: Path) -> Dataset:
    """Farmland in Indiana from AVIRIS: 145×145 pixels, 200 bands, 16 classes, as .mat or .npy files.

    From Baumgardner, Biehl and Landgrebe 2015. There is no standard split, so by default each seed samples a quarter
    of the 16×16 blocks for training.
    """

    def find_local_file(download: Download) -> Path | None:
        return find_file(root, [download.name, download.name.replace(".mat", ".npy")])

    missing_downloads = [download for download in DOWNLOADS if not find_local_file(download)]
    ensure_downloaded(
        root, lambda: all(map(find_local_file, DOWNLOADS)), missing_downloads, find_error=_find_file_error
    )
    cube, mask = filter(None, map(find_local_file, DOWNLOADS))
    return Dataset(
        CLASSES,
        make_scene_sources("indian-pines", CLASSES, {"hsi": cube}, {None: mask}),
        replace(PIXEL_RECIPE, split="blocks"),
        lacks_standard_split="Indian Pines has no standard split.",
    )


def _find_file_error(directory: Path) -> str | None:
    """Detect a download that is not a MAT file, such as an HTML error page. There are no published checksums."""
    for path in directory.iterdir():
        try:
            _ = as_raster_source(path).metadata
        except UserError:
            return f"{path.name} is not a readable MAT file"
    return None
