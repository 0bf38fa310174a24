"""The steps at which the trainer logs and validates. This needs no torch."""

import math

from rslossbench.config import RunConfig

_MIN_LOG_INTERVAL_STEPS = 10
_MAX_CURVE_POINTS = 1000
_CURVE_VALIDATION_COUNT = 8
_SELECTION_VALIDATION_COUNT = 20


def get_log_interval(config: RunConfig) -> int:
    """Return the steps between curve points. Each validation also adds a point."""
    return max(_MIN_LOG_INTERVAL_STEPS, math.ceil(config.steps / _MAX_CURVE_POINTS))


def get_validation_interval(config: RunConfig) -> int:
    """Return the steps between validations. The last step is always validated."""
    if config.validation_interval:
        return config.validation_interval
    if config.selects_checkpoint:
        return math.ceil(config.steps / _SELECTION_VALIDATION_COUNT)
    log_interval = get_log_interval(config)
    return log_interval * math.ceil(config.steps / log_interval / _CURVE_VALIDATION_COUNT)


def count_validations(config: RunConfig) -> int:
    """Return the number of validations in a training that does not stop early."""
    return math.ceil(config.steps / get_validation_interval(config))
