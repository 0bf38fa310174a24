"""The models of the JSON files that runs and suites store. They are used both to write and to read.

Field names are JSON keys, and must not change. A field that was added to format 1 needs a default.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from rslossbench.config import OptionsByType, RunConfig
from rslossbench.data.spec import BACKGROUND, get_background_index
from rslossbench.metrics import MetricName, SourceScores
from rslossbench.registry.import_path import TORCHGEO_FILE_OPTIONS, is_torchgeo_dataset
from rslossbench.storage.claims import ClaimConfig
from rslossbench.storage.inputs import InputSpec
from rslossbench.storage.published import PublishedTable
from rslossbench.storage.table_options import TableOptions
from rslossbench.storage.trainings import TrainingRecord
from rslossbench.storage.tuning import SelectionRecord, Tuning

type RunStatus = Literal["finished", "cached", "skipped", "failed", "pruned"]


class RunMetadata(BaseModel):
    """config.json."""

    id: str
    method_id: str | None = None
    """Equal for runs that differ only in their seed and data."""
    config: RunConfig
    given_options: OptionsByType | None = None
    """The component options that differ from their defaults."""
    total_steps: int | None
    trainings: list[TrainingRecord] = []
    """The kept step and the stop step of each network and stage, if the run selects a checkpoint."""
    classes: list[str]
    background_class: str | None = BACKGROUND
    left_out: list[str] = []
    bands: dict[str, int]
    inputs: InputSpec
    synthetic: bool
    provenance: dict[str, Any]
    literal_background: bool = False
    """Whether the method treated the background label of a partially labelled source as exact."""
    parameter_count: int | None = None
    trainable_parameter_count: int | None = None

    @model_validator(mode="after")
    def _clear_absent_background(self) -> Self:
        if self.background_class not in self.classes:
            self.background_class = None
        return self

    @property
    def background(self) -> int | None:
        """The index of the background class, if there is one."""
        return get_background_index(self.classes, self.background_class)

    @property
    def dataset_title_options(self) -> dict[str, Any]:
        """The given options of the dataset that belong in titles and filenames."""
        omitted = TORCHGEO_FILE_OPTIONS if is_torchgeo_dataset("dataset", self.config.dataset) else ()
        options = (self.given_options or {}).get("dataset", {})
        return {name: value for name, value in options.items() if name not in omitted}


class SplitScores(BaseModel):
    """The metrics of one split. docs/guide/scoring.md defines them."""

    miou: float | None
    iou: dict[str, float | None]
    oa: float | None
    aa: float | None
    kappa: float | None
    accuracy: dict[str, float | None]
    pixels: int
    exact_share: float | None
    confusion: list[list[int]]
    precision: dict[str, float | None] = {}
    mean_precision: float | None = None
    recall: dict[str, float | None] = {}
    mean_recall: float | None = None
    f1: dict[str, float | None] = {}
    mean_f1: float | None = None
    boundary_iou: dict[str, float | None] = Field(default={}, exclude_if=lambda values: not values)
    boundary_distance: int | None = Field(default=None, exclude_if=lambda distance: distance is None)
    sources: list[SourceScores] = []
    extra: dict[str, float | None] = Field(default={}, exclude_if=lambda values: not values)
    """The values of metric plugins."""


def _add_unknown_distances(proximity: dict[str, Any]) -> dict[str, Any]:
    """Supply the default of `unknown`. Without that key, the last bin also has the pixels of unrelated images."""
    if "unknown" in proximity:
        return proximity
    *near_bins, far_bin = proximity["by_distance"]
    empty_bin = {"pixels": 0, "oa": None}
    if proximity["within_reach"] or any(distance_bin["pixels"] for distance_bin in near_bins):
        return proximity | {"unknown": empty_bin}
    unknown_bin = {key: far_bin[key] for key in empty_bin}
    return proximity | {"within_reach": None, "by_distance": [*near_bins, far_bin | empty_bin], "unknown": unknown_bin}


type Proximity = Annotated[dict[str, Any], AfterValidator(_add_unknown_distances)]


@dataclass(frozen=True)
class PreviewRecord:
    """What a file in pictures/ shows. `index` starts at 0 in each split. The names are None if they were not stored."""

    split: str
    index: int
    source: str | None = None
    scene: str | None = None


class RunMetrics(BaseModel):
    """metrics.json. The dictionaries are keyed by split."""

    val: SplitScores | None
    test: SplitScores | None
    proximity: dict[str, Proximity] = {}
    seconds: dict[str, float]
    extra_basis: dict[str, dict[str, dict[str, Any]]] = Field(default={}, exclude_if=lambda values: not values)
    """The code and options with which each metric plugin was computed."""
    warnings: list[str] = []
    """What limits the meaning of the scores, such as an area that two splits share."""
    training_sources: list[SourceScores] = []
    """The class fractions in a sample of each source's training imagery, if one was predicted."""
    previews: dict[str, list[PreviewRecord]] = {}

    def get_scores(self, split: str) -> SplitScores | None:
        """Return the scores of "val" or "test", or None if that split has not been scored."""
        return self.test if split == "test" else self.val


def merge_warnings(warning_lists: Iterable[Iterable[str]]) -> list[str]:
    """Return the distinct warnings, in the order of their first occurrence."""
    return list(dict.fromkeys(warning for warnings in warning_lists for warning in warnings))


class SceneCounts(BaseModel):
    """The pixel counts of one scene, by class."""

    source: str
    scene: str
    image: int
    """Equal for scenes that label the same image."""
    positives: list[int]
    intersection: list[int]
    union: list[int]
    hits: list[int] | None = None

    @property
    def class_counts(self) -> list[list[int]]:
        """The [3, C] positives, intersections and unions."""
        return [self.positives, self.intersection, self.union]


class SplitCounts(BaseModel):
    """scenes-val.json and scenes-test.json."""

    scenes: list[SceneCounts]


class RunEnvironment(BaseModel, extra="allow"):
    """environment.json. It is not part of the run id. A network adds the fields of `Method.describe_environment`."""

    date: str
    system: str
    cores: int | None
    python: str
    libraries: dict[str, str]


class PendingRunRecord(BaseModel):
    """The file in unfinished/ of a run that has no result."""

    status: str
    reason: str
    config: RunConfig | None = None
    id: str | None = None
    synthetic: bool = False
    output_directory: Path | None = Field(default=None, exclude=True)
    """Where the record was found. It is not stored."""


class SuiteRecord(BaseModel):
    """suite.json."""

    title: str
    names: dict[str, str]
    """The method name of each run, by run id."""
    rank_by: MetricName
    selections: list[SelectionRecord] = []
    earlier_winners: dict[str, str] = {}
    """The method name of each run that won the tuning of an earlier command, by run id."""
    published: PublishedTable | None
    name: str | None = None
    """The stem of the suite's filename."""
    table_options: TableOptions = TableOptions()
    claims: list[ClaimConfig] = []


@dataclass(frozen=True)
class RunResult:
    """One entry of `run --json`.

    Attributes:
        metrics: The scores on the test split.
        reason: Why the run was skipped or failed.
        proximity: The distances from test pixels to training pixels; under `--score val`, from validation pixels.
        background_class: The class that mIoU excludes, if there is one.
        warnings: The warnings about the data.
        training_sources: The class fractions in a sample of each source's training imagery.
        collapse: Why the map counts as collapsed. It is empty if the map has not collapsed.
        literal_background: See `RunMetadata`.
        parameter_count: The number of the model's parameters, if it reports one.
        trainable_parameter_count: The number of those that fitting changes.
        tuning: The summary of the sweep in which the run is a candidate, if there is one.
        trainings: See `RunMetadata`.
    """

    status: RunStatus
    config: dict[str, Any]
    synthetic: bool
    id: str | None = None
    path: str | None = None
    metrics: dict[str, Any] | None = None
    val_metrics: dict[str, Any] | None = None
    seconds: float | None = None
    reason: str | None = None
    proximity: dict[str, Any] | None = None
    left_out: Sequence[str] = ()
    background_class: str | None = None
    warnings: Sequence[str] = ()
    training_sources: Sequence[dict[str, Any]] = ()
    collapse: Sequence[str] = ()
    literal_background: bool = False
    parameter_count: int | None = None
    trainable_parameter_count: int | None = None
    tuning: Tuning | None = None
    trainings: Sequence[dict[str, Any]] = ()

    def as_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return asdict(self)
