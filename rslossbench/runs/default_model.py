"""Selects the model of a run for which the user names none."""

from collections.abc import Mapping, Sequence
from typing import Any

from rslossbench.config import RunConfig
from rslossbench.data.spec import PIXEL_RECIPE, Dataset, Recipe
from rslossbench.runs.request import GridRequest
from rslossbench.runs.weights_groups import WeightsGroup

_DEFAULT_MODEL = RunConfig().model
_FROZEN_MODELS = {_DEFAULT_MODEL: "frozen-vit", "light-unet": "light-frozen-vit"}
"""The model for partial labels, by the model for full labels that it replaces."""
_PER_PIXEL_MODEL = "profile-net"
"""The member of the single-scene default that also works without spatial context."""
_TRAINABLE_ENCODER_OPTIONS = ("encoder", "weights", "encoder_lr", "freeze")


def select_default_model(
    dataset: Dataset,
    request: GridRequest,
    preset: Mapping[str, Any],
    weights: WeightsGroup,
    compared_requests: Sequence[GridRequest],
) -> str:
    """Return the model of the preset, of the run that `--weights` names, or of the dataset, in that order.

    `request`, and those of `compared_requests` that share a dataset with it and name no model, get a frozen encoder
    either all or not at all. So a comparison of labels or of initial weights does not also compare two models.
    """
    recipe, axes = dataset.recipe, request.axes
    has_encoder = axes["encoder"] != [None] or weights.encoder is not None
    recipe_model = recipe.model
    if recipe_model == PIXEL_RECIPE.model and (dataset.isolated_pixels or 1 in axes["crop"]):
        recipe_model = _PER_PIXEL_MODEL
    if has_encoder and recipe_model in (PIXEL_RECIPE.model, _PER_PIXEL_MODEL):
        recipe_model = None  # an explicit --encoder implies a model that has one
    model: str = preset.get("model") or weights.model or recipe_model or _DEFAULT_MODEL
    grids = [axes] + [
        other.axes
        for other in compared_requests
        if other.axes["model"] == [None] and not set(other.axes["dataset"]).isdisjoint(axes["dataset"])
    ]
    label_modes = {mode for grid in grids for mode in grid["labels"]}
    has_partial_labels = not dataset.is_fully_labelled or not label_modes <= {None, "full"}
    has_encoder_options = any(grid[name] != [None] for grid in grids for name in _TRAINABLE_ENCODER_OPTIONS)
    if has_partial_labels and not has_encoder_options and recipe == Recipe(loss=recipe.loss, split=recipe.split):
        return _FROZEN_MODELS[model]
    return model
