"""The result versions of the built-in code, which are part of the run id.

Raise a version whenever a change can alter a seeded result by more than rounding, so that no stale run is reused.
Leave it alone otherwise, so that finished runs survive an upgrade. tests/integration/test_result_versions.py fails
when a result changes and its version does not.
"""

RUNNER_VERSION = 2
"""Covers the code that all runs share: decoding, splitting, sampling, training, tiling and scoring."""

COMPONENT_VERSIONS: dict[str, dict[str, int]] = {
    "loss": {
        "ce": 1,
        "pl": 1,
        "ca": 1,
        "marginal": 1,
        "infill": 1,
        "focal": 1,
        "bce": 1,
        "dice": 1,
        "tversky": 1,
        "lovasz": 1,
        "leaf-dice": 1,
        "exclusion": 1,
    },
    "model": {
        "unet": 1,
        "unetplusplus": 1,
        "manet": 1,
        "linknet": 1,
        "fpn": 1,
        "pspnet": 1,
        "deeplabv3": 1,
        "deeplabv3plus": 1,
        "pan": 1,
        "upernet": 1,
        "segformer": 1,
        "dpt": 1,
        "light-unet": 1,
        "frozen-vit": 1,
        "light-frozen-vit": 1,
        "unet-unpadded": 1,
        "profile-net": 1,
        "texture-net": 1,
        "cocnn": 1,
        "cascaded-attention": 1,
        "elm": 1,
        "nearest-label": 1,
        "svm": 1,
    },
    # `flips` or `none` alone is part of the sampling, so raise `RUNNER_VERSION` for those.
    "augment": {"none": 1, "flips": 1, "scale": 1, "rotation": 1, "color": 1, "cutmix": 1},
    "metric": {"boundary-iou": 1},
    "dataset": {
        "toytown": 1,
        "toytown-full": 1,
        "dubai": 1,
        "dubai-5": 1,
        "duke": 1,
        "inria": 1,
        "spacenet-buildings": 1,
        "spacenet-roads": 1,
        "loveda": 1,
        "landcoverai": 1,
        "landcoverai100": 1,
        "potsdam": 1,
        "vaihingen": 1,
        "deepglobe": 1,
        "trento": 1,
        "houston2013": 1,
        "houston2013-pixels": 1,
        "indian-pines": 1,
    },
}
"""By component type and name. The data's content is hashed, so a dataset's version covers only its own decoding."""


def get_raised_versions(component_type: str) -> dict[str, int]:
    """Return the versions above 1, for the identity of a plugin or dataset file, which may wrap any built-in.

    Omitting the others means that adding a built-in component changes no run id.
    """
    return {name: version for name, version in COMPONENT_VERSIONS.get(component_type, {}).items() if version > 1}
