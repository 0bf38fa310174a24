"""The class names that torchgeo's datasets do not declare, or declare for other values than those of their masks."""

from typing import Any

from rslossbench.data.spec import IGNORE
from rslossbench.errors import UserError

CHANGE = ("no-change", "change")
# The values in the files of L7Irish and L8Biome
LANDSAT_CLOUDS = {0: IGNORE, 64: "cloud-shadow", 128: "clear", 192: "thin-cloud", 255: "cloud"}
AGRIFIELDNET = {
    **dict(enumerate((IGNORE, "wheat", "mustard", "lentil", "fallow", "green-pea", "sugarcane"))),
    **{8: "garlic", 9: "maize", 13: "gram", 14: "coriander", 15: "potato", 16: "berseem", 36: "rice"},
}
BENIN_CASHEWS = (IGNORE, "well-managed", "poorly-managed", "non-plantation", "residential", "background", IGNORE)
CHESAPEAKE = (IGNORE, "water", "tree-canopy", "low-vegetation", "barren", "impervious-other", "impervious-road")
IGBP = (
    *(IGNORE, "evergreen-needleleaf-forest", "evergreen-broadleaf-forest", "deciduous-needleleaf-forest"),
    *("deciduous-broadleaf-forest", "mixed-forest", "closed-shrubland", "open-shrubland", "woody-savanna", "savanna"),
    *("grassland", "permanent-wetland", "cropland", "urban", "cropland-natural-mosaic", "snow-ice", "barren", "water"),
)
KENYA_CROPS = (
    *(IGNORE, "maize", "cassava", "common-bean", "maize-and-common-bean", "maize-and-cassava", "maize-and-soybean"),
    "cassava-and-common-bean",
)
SOUTH_AFRICA_CROPS = (
    *(IGNORE, "lucerne-medics", "planted-pastures", "fallow", "wine-grapes", "weeds", "small-grain-grazing", "wheat"),
    *("canola", "rooibos"),
)
# The CORINE classes that the 19 classes of BigEarthNet omit, and the value of unlabelled pixels
BIGEARTHNET_IGNORED_VALUES = (122, 123, 124, 131, 132, 133, 141, 142, 332, 334, 335, 423, 999)


def get_field_classes(dataset: Any) -> dict[int, str]:
    """Return the classes of FieldsOfTheWorld."""
    return {0: "background", 1: "field", **({2: "field-boundary"} if dataset.target == "3-class" else {}), 3: IGNORE}


def get_flair_classes(dataset: Any) -> list[str]:
    """Return the classes of FLAIR-HUB, without the land cover classes that its authors exclude."""
    from torchgeo.datasets.flair import TASKS

    excluded_names = ("clear cut", "ligneous", "mixed", "undefined")
    return [IGNORE if name in excluded_names else name for name in TASKS[dataset.dataset_type]["classes"]]


def get_enviroatlas_classes(dataset: Any) -> dict[int, str]:
    """Return the classes of EnviroAtlas by the values in its files."""
    indices = enumerate(dataset.raw_enviroatlas_to_idx_map.tolist())
    return {value: dataset.highres_classes[index] if index else IGNORE for value, index in indices}


def get_ssl4eo_classes(dataset: Any) -> list[str]:
    """Return the classes of SSL4EOLBenchmark, named by their codes in the product. The code 0 is no data."""
    if dataset.classes[0] != 0:
        raise UserError(f"dataset.classes must start with 0, which replaces all other codes, unlike {dataset.classes}.")
    return [IGNORE, *(f"{dataset.product}-{code}" for code in dataset.classes[1:])]


def get_iobench_classes(dataset: Any) -> dict[int, str]:
    """Return the classes of IOBench, named by their codes in the Cropland Data Layer."""
    return {code: f"cdl-{code}" if code and code in dataset.cdl.classes else IGNORE for code in range(256)}


def get_agrifieldnet_classes(dataset: Any) -> dict[int, str]:
    """Return the classes of AgriFieldNet that its argument `classes` selects."""
    return {code: name if code in dataset.inverse_map else IGNORE for code, name in AGRIFIELDNET.items()}
