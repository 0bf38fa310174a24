"""Suite files and options for tests of `bench`."""

from pathlib import Path

SUITE_HEADER = 'dataset = "tiny"\nlabels = "disjoint"\nseed = [0, 1]\n'
TWO_METHODS = 'baseline = "ce"\nmethod = [{ loss = "ce" }, { loss = "ca" }]\n'
FAST_ESTIMATOR_SETTINGS = {"model.c": 10, "model.gamma": 0.1, "model.hidden": 20, "model.pixels": 60}
"""They spare svm its grid search, and elm its large eigendecompositions."""
FAST_ESTIMATOR_OPTIONS = " ".join(f"--set {key}={value}" for key, value in FAST_ESTIMATOR_SETTINGS.items())


def write_suite(text, header=SUITE_HEADER, path="s.toml"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(header + text, encoding="utf-8")
    return path
