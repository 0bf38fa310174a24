"""The rules between training options: defaults that another option implies, and values that would have no effect."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rslossbench.config import DEPENDENT_OPTIONS, OPTIONS, SGD_LR_FACTOR, SGD_MAX_LR, SGD_WEIGHT_DECAY, RunConfig
from rslossbench.data.scenes import TrainingData
from rslossbench.errors import Unsuitable, UserError
from rslossbench.labels.table import compute_positive_mask
from rslossbench.training.intervals import count_validations, get_validation_interval

# A budget option, such as --steps, may be given to an estimator, which ignores it.
_NETWORK_ONLY_OPTIONS = ("optimizer", "keep_checkpoint", "early_stopping", "validation_interval", "sampling")


def apply_implied_defaults(
    values: Mapping[str, Any], explicit_names: Collection[str], recommended: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the training options of one run, with the defaults that its other options imply.

    Args:
        values: The options, in which the omitted ones have their recommended values.
        explicit_names: The options that the user gave, which are never replaced.
        recommended: The values of the dataset, the preset and the model.
    """
    implied: dict[str, Any] = {}
    if values["optimizer"] == "sgd" and recommended.get("optimizer") != "sgd":
        lr = round(SGD_LR_FACTOR * values["lr"], 12)  # without binary rounding error, since tables print it
        implied |= {"lr": min(lr, SGD_MAX_LR), "weight_decay": SGD_WEIGHT_DECAY}
    if values["early_stopping"] and "keep_checkpoint" not in recommended:
        implied["keep_checkpoint"] = "best"
    return {**values, **{name: value for name, value in implied.items() if name not in explicit_names}}


def validate_options_are_used(explicit_names: Iterable[str], configs: Iterable[RunConfig]) -> None:
    """Raise `UserError` for a training option of `explicit_names` that has no effect on any of `configs`."""
    names = sorted({*explicit_names} & {*DEPENDENT_OPTIONS, *_NETWORK_ONLY_OPTIONS})
    configs = list(configs) if names else []  # a generator may have to load data
    network_configs = [config for config in configs if config.is_network]
    for name in names:
        if not network_configs:
            raise UserError(
                f"{OPTIONS[name].flag} has no effect on {configs[0].model}, which is not a network. Omit it."
            )
        if name in DEPENDENT_OPTIONS:
            required_name, required_values = DEPENDENT_OPTIONS[name]
            actual_values = dict.fromkeys(getattr(config, required_name) for config in network_configs)
            if actual_values.keys().isdisjoint(required_values):
                flag = OPTIONS[required_name].flag
                raise UserError(
                    f"{OPTIONS[name].flag} has no effect with {flag} {','.join(actual_values)}. "
                    f"Omit it, or use {flag} {' or '.join(required_values)}."
                )


def validate_training_options(config: RunConfig, tasks: Sequence[TrainingData]) -> None:
    """Check the options of a network against its budget and its data.

    Args:
        config: The options of the run.
        tasks: The data of each of its networks.

    Raises:
        Unsuitable: If the warm-up or early stopping does not fit in `config.steps`, or validation data is missing.
    """
    if config.warmup_steps >= config.steps:
        raise Unsuitable(
            f"--warmup {config.warmup:g} takes all of --steps {config.steps}. Lower it, or give a fraction such as 0.1."
        )
    if config.selects_checkpoint or config.validation_interval:
        for data in tasks:
            _validate_validation_data(config, data)
    # The first validation sets the best score, and a stop at the last one saves no step.
    if config.early_stopping and config.early_stopping + 2 > (validation_count := count_validations(config)):
        raise Unsuitable(
            f"--early-stopping {config.early_stopping} can never stop a training with {validation_count} validations "
            f"(--steps {config.steps}, --validation-interval {get_validation_interval(config)}). "
            "Lower --early-stopping or --validation-interval."
        )


def _validate_validation_data(config: RunConfig, data: TrainingData) -> None:
    """Raise `Unsuitable` if the validation mIoU of `data` is undefined."""
    foreground = [index for index in range(len(data.classes)) if index != data.background]
    for source in data.val:
        is_foreground_code = compute_positive_mask(source.label_table.members)[:, foreground].any(axis=1)
        if any(scene.pixel_count_by_code[is_foreground_code].any() for scene in source.scenes):
            return
    name = "early_stopping" if config.early_stopping else "keep_checkpoint"
    name = name if config.selects_checkpoint else "validation_interval"
    missing_data = "validation split"
    if data.val or config.networks == "per-class":
        missing_data = f"validation pixel of {' or '.join(data.classes[index] for index in foreground)}"
    raise Unsuitable(
        f"{OPTIONS[name].flag} {getattr(config, name)} needs validation data, and {config.dataset} has no "
        f'{missing_data}. On a single scene, --holdout regions creates a split; in a dataset file, use split = "val".'
    )
