"""Creates the torchgeo dataset of one split, and turns torchgeo's exceptions into errors that state the fix."""

import copy
import inspect
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torchgeo.datasets
from torchgeo.datasets import DatasetNotFoundError, DependencyNotFoundError

from rslossbench._utils.offline import OFFLINE_VARIABLE, is_offline
from rslossbench.datasets.torchgeo_catalog.layouts import LAYOUTS
from rslossbench.datasets.torchgeo_catalog.request import DatasetRequest, format_arguments
from rslossbench.datasets.torchgeo_dates import LayerSelection
from rslossbench.datasets.torchgeo_samples import SampleArrays, SampleReader
from rslossbench.errors import UserError, format_error

_FILE_SUFFIX_PATTERN = re.compile(r"\.(tiff?|png|jpg|jp2|npz|nc)\Z", re.IGNORECASE)


class SplitInstance:
    """The samples of one split. It is not thread-safe.

    Args:
        request: The dataset and its options.
        split_arguments: The constructor arguments that select the split.

    Raises:
        UserError: If the files or a dependency are missing, or torchgeo rejects an option.
    """

    def __init__(self, request: DatasetRequest, split_arguments: Mapping[str, Any]) -> None:
        self._request, entry = request, request.entry
        self._selection = LayerSelection(request.dates, dates_option="--set dataset.dates")
        with translate_errors(request):
            self.dataset = _create_dataset(request, split_arguments)
            entry.prepare(self.dataset)
        if entry.has_date_list:
            dates = self.dataset.dates
            self.dataset.dates = [dates[index] for index in self._selection.select_dates(len(dates))]
            self._selection = LayerSelection()

    @cached_property
    def identifiers(self) -> list[str]:
        """The path or identifier of each sample."""
        list_names = self._request.entry.list_names
        return list(map(str, list_names(self.dataset) if list_names else range(len(self.dataset))))

    @cached_property
    def indices_by_name(self) -> dict[str, int]:
        """The index of each sample, by a unique name. torchgeo's order may depend on the file system."""
        stems = [_FILE_SUFFIX_PATTERN.sub("", Path(identifier).name) for identifier in self.identifiers]
        counts: Counter[str] = Counter()
        indices = {}
        for index in sorted(range(len(stems)), key=self.identifiers.__getitem__):
            counts[stem := stems[index]] += 1
            indices[stem if counts[stem] == 1 else f"{stem}~{counts[stem]}"] = index
        return indices

    @cached_property
    def _reader(self) -> SampleReader:
        request = self._request
        samples = _CorrectedSamples(lambda index: request.entry.read_sample(self.dataset, index))
        queries = range(len(self.identifiers))
        return SampleReader(samples, str(request), queries, {0: "ignore"}, request.nodata, self._selection)

    def read_arrays(self, name: str) -> SampleArrays:
        """Return the sample `name`, a key of `indices_by_name`."""
        with translate_errors(self._request, name):
            return self._reader.read_arrays(self.indices_by_name[name])


class _CorrectedSamples:
    """Hides the instance from `NodataTracker`, which must only see the corrected samples."""

    def __init__(self, read_sample: Any) -> None:
        self._read_sample = read_sample

    def __getitem__(self, index: int) -> Any:
        return self._read_sample(index)


def _create_dataset(request: DatasetRequest, split_arguments: Mapping[str, Any]) -> Any:
    dataset_class = getattr(torchgeo.datasets, request.class_name)
    arguments = {**request.entry.defaults, **request.arguments, **request.entry.fixed_arguments, **split_arguments}

    def create(**download: bool) -> Any:
        return dataset_class(str(request.root), **copy.deepcopy(arguments), **download)  # MapInWild edits its list

    random_state = np.random.get_state()  # SSL4EOLBenchmark seeds the global generator
    try:
        with redirect_stdout(sys.stderr):
            dataset = create()
            return dataset if len(dataset) else create()  # SpaceNet lists no files in the call that extracts them
    except DatasetNotFoundError as error:
        can_download = "download" in inspect.signature(dataset_class).parameters
        if not (can_download and request.download) or is_offline():
            raise UserError(_format_missing_dataset(request, can_download)) from error
        request.root.mkdir(parents=True, exist_ok=True)
        with redirect_stdout(sys.stderr):
            return create(download=True)
    finally:
        np.random.set_state(random_state)


def _format_missing_dataset(request: DatasetRequest, can_download: bool) -> str:
    download_hint = f"`rslossbench data fetch {request}` downloads it."
    if not can_download:
        download_hint = f"It requires a manual download: see the documentation of {request.class_name} in torchgeo."
    elif is_offline():
        download_hint = f"{OFFLINE_VARIABLE} forbids downloads."
    layout = LAYOUTS.get(request.class_name, "the publisher's files")
    return (
        f"{request} is not in {request.root}, which must contain {layout}. {download_hint} "
        "To use a copy in another directory, pass --set dataset.root=DIRECTORY."
    )


@contextmanager
def translate_errors(request: DatasetRequest, sample_name: str = "") -> Iterator[None]:
    """Raise `UserError` for any exception of torchgeo, which validates its arguments and files with few messages."""
    try:
        yield
    except UserError:
        raise
    except (DependencyNotFoundError, ImportError) as error:
        match = re.search(r"pyarrow|[\w-]+(?= is not installed)", str(error))
        fix = f"Install {match[0]}, as with `pip install {match[0]}`." if match else format_error(error)
        raise UserError(f"{request} needs a package or program that is not installed. {fix}") from error
    except Exception as error:
        cause = format_error(error)
        if isinstance(error, AssertionError) and not str(error):
            cause = str(traceback.extract_tb(error.__traceback__)[-1].line)
        subject = f"read the sample {sample_name} of {request}" if sample_name else f"open {request}"
        options = format_arguments(request.arguments, "dataset.")
        raise UserError(
            f"Cannot {subject} in {request.root} ({cause}). "
            + (f"Check {options} against `rslossbench list {request}`, and" if options else "Check")
            + " that the dataset's files are complete."
        ) from error
