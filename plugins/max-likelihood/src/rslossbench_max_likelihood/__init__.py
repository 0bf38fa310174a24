"""Registers the Gaussian maximum-likelihood classifier with rslossbench."""

import rslossbench


@rslossbench.hookimpl
def register_models(register: rslossbench.Register) -> None:
    """Register the model by its import path, so that it is imported only when it is used."""
    register(
        "max-likelihood",
        "rslossbench_max_likelihood.classifier:MaximumLikelihood",
        summary="Per-pixel classifier with one Gaussian per class",
    )
