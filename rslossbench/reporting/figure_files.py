"""Names the PDF and PNG files of a report's figures."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from rslossbench._utils.hashing import hash_json
from rslossbench._utils.ownership import DeferredContent
from rslossbench.analysis.aggregation import SHORT_HASH_LENGTH
from rslossbench.analysis.leaderboard import Leaderboard
from rslossbench.errors import UserError
from rslossbench.split_spec import strip_fold
from rslossbench.visualization.content import FILE_FORMATS, PaperFigure

MAX_FIGURES_VARIABLE = "RSLOSSBENCH_MAX_FIGURES"
_DEFAULT_MAX_FIGURES = 40
_MAX_STEM_LENGTH = 80


def get_max_figure_count() -> int:
    """Return the number of figures that a report may write as files.

    Raises:
        UserError: If the environment variable is invalid.
    """
    text = os.environ.get(MAX_FIGURES_VARIABLE) or str(_DEFAULT_MAX_FIGURES)
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UserError(f"{MAX_FIGURES_VARIABLE} must be a number of figures, such as 100 or 0, not {text!r}.")
    return int(text)


def get_figure_stems(leaderboards: Sequence[Leaderboard]) -> list[str]:
    """Return how each leaderboard's figure paths start. They stay the same when seeds or methods are added."""
    stems = list(map(_format_stem, leaderboards))
    counts = Counter(stems)
    return [
        f"figures/{stem}" + (f"-{hash_json(leaderboard.title)[:SHORT_HASH_LENGTH]}" if counts[stem] > 1 else "")
        for leaderboard, stem in zip(leaderboards, stems, strict=True)
    ]


def _format_stem(leaderboard: Leaderboard) -> str:
    """Use only the characters that LaTeX and every file system accept."""
    config = leaderboard.metadata.config
    dataset_options = leaderboard.metadata.dataset_title_options
    parts = [
        Path(config.dataset).name.removesuffix(".toml"),
        *(f"{key} {value}" for key, value in dataset_options.items()),
        *config.modalities,
        "" if config.labels == "full" else config.labels,
        "" if config.split == "standard" else strip_fold(config.split).replace("%", "pct"),
    ]
    stem = "-".join(re.findall(r"[a-z0-9]+", " ".join(parts).lower()))[:_MAX_STEM_LENGTH] or "data"
    return f"{stem}-val" if leaderboard.split == "val" else stem


def get_figure_files(figures: Mapping[str, PaperFigure]) -> dict[str, DeferredContent]:
    """Return the files of `figures`, whose keys are paths without a suffix."""
    return {
        f"{stem}.{file_format}": DeferredContent(figure.input_hash, partial(figure.render, file_format))
        for stem, figure in figures.items()
        for file_format in FILE_FORMATS
    }
