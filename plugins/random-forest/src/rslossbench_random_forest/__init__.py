"""Registers a random forest with rslossbench."""

import rslossbench


@rslossbench.hookimpl
def register_models(register: rslossbench.Register) -> None:
    """Register the model. `libraries` adds the version of scikit-learn to the run id."""
    register(
        "random-forest",
        "rslossbench_random_forest.forest:RandomForest",
        summary="Per-pixel random forest",
        libraries=("scikit-learn",),
    )
