"""What must be known about a torchgeo dataset class to train on it correctly."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rslossbench.data.spec import Split
from rslossbench.datasets.torchgeo_dates import DateSelection

type SplitArguments = Mapping[Split | None, Mapping[str, Any]]
"""The constructor arguments that select each split. The samples under None are split automatically."""
type ClassNames = Sequence[str] | Mapping[int, str]
"""The class name or "ignore" for each mask value. A sequence starts at the value 0."""
type SceneFiles = dict[str, Any]
"""The JSON description of a scene that is read from its files, as `scene_files.describe_scene` returns it."""


def get_names_by_value(names: ClassNames) -> dict[int, str]:
    """Return either form of `ClassNames` as a dictionary."""
    return dict(names.items() if isinstance(names, Mapping) else enumerate(names))


def map_splits(train: str = "train", val: str | None = None, test: str | None = None) -> SplitArguments:
    """Map values of the argument `split`. Whichever of `val` and `test` is omitted is taken from `train`."""
    names: dict[Split | None, str | None] = {"train" if val else None: train, "val": val, "test": test}
    return {split: {"split": name} for split, name in names.items() if name}


def _select_all_samples() -> SplitArguments:
    return {None: {}}


@dataclass(frozen=True)
class CatalogEntry:
    """The facts about one class. The callables receive an instance of it, unless stated otherwise.

    Attributes:
        splits: The splits, or a function that returns them, whose parameters are options of the dataset.
        classes: The names of the mask values. None requires the option `classes`.
        ignored_values: The mask values that are not classes, whatever `classes` names them.
        background: The name of the class that mIoU excludes, if `classes` has it.
        list_names: Returns each sample's path or identifier. None names the samples by their indices.
        band_names: The names of one date's bands. They are not used if their number is wrong.
        dates: The default of the option `dates`.
        has_date_list: Whether the instance reads the dates in its attribute `dates`, so that a selection saves reads.
        is_georeferenced: Whether `list_names` returns GeoTIFFs whose positions the automatic split needs.
        defaults: Constructor arguments whose defaults are replaced.
        fixed_arguments: Constructor arguments that are not options.
        rejected_values: Maps an option to the values that do not give a deterministic semantic segmentation.
        prepare: Corrects a new instance.
        read_sample: Returns the sample with an index, with the keys "image" and "mask".
        list_scenes: Returns the files of each scene, which are then read without torchgeo.
        named_dataset: The import path of a built-in dataset that reads the same directory, and replaces the class.
        note: Sentences for `rslossbench list`.
    """

    splits: SplitArguments | Callable[..., SplitArguments] = _select_all_samples
    classes: ClassNames | Callable[[Any], ClassNames] | None = lambda dataset: dataset.classes
    ignored_values: Collection[int] = ()
    background: str = "background"
    list_names: Callable[[Any], Iterable[Any]] | None = None
    band_names: Sequence[str] | Callable[[Any], Any] = lambda dataset: getattr(dataset, "bands", ())
    dates: DateSelection = "all"
    has_date_list: bool = False
    is_georeferenced: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed_arguments: Mapping[str, Any] = field(default_factory=dict)
    rejected_values: Mapping[str, Collection[Any]] = field(default_factory=dict)
    prepare: Callable[[Any], None] = lambda dataset: None
    read_sample: Callable[[Any, int], dict[str, Any]] = lambda dataset, index: dataset[index]
    list_scenes: Callable[[Any], Iterable[SceneFiles]] | None = None
    named_dataset: str | None = None
    note: str = ""
