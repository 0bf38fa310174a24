"""The input of one run for one image of any size, and its prediction on the grid of that image."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import Grid, iter_row_slices
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.normalization import rescale_imagery
from rslossbench.inference.pixel_size import PixelSizePolicy
from rslossbench.inference.preprocessing import Preprocessor, ReadOverrides, get_native_reader
from rslossbench.inference.streaming import open_imagery
from rslossbench.methods.base import HostChunk, PredictionChunk, PredictionInput
from rslossbench.metrics import NO_PREDICTION
from rslossbench.storage.schema import RunMetadata


@dataclass(frozen=True, eq=False)
class PredictionJob:
    """One image, or one region of a mosaic, as one run reads it.

    Attributes:
        metadata: The config.json of the run.
        readers: The reader of each modality, in the run's order. The first defines the output grid.
        rescalings: The [2, bands] gain and offset of each modality.
        resampling_note: A message if the image is resampled, or has another pixel size than the training imagery.
        warnings: The assumptions that were made about the image.
    """

    metadata: RunMetadata
    readers: Mapping[str, ImageReader]
    rescalings: Sequence[NDArray[np.float32]]
    resampling_note: str | None
    warnings: Sequence[str]

    @classmethod
    def from_rasters(
        cls,
        metadata: RunMetadata,
        rasters: Mapping[str, RasterSource],
        overrides: ReadOverrides,
        size_policy: PixelSizePolicy,
    ) -> Self:
        """Validate the metadata and a sample of the values of an image, which has one raster for each modality.

        Raises:
            UserError: If the run cannot read the image.
        """
        inputs = {name: Preprocessor(metadata, name, rasters[name], overrides) for name in metadata.bands}
        first_input = next(iter(inputs.values()))
        grids, note = size_policy.select_grids(first_input.raster, first_input.pixel_size_m)
        readers = {name: preprocessor.create_reader(grids) for name, preprocessor in inputs.items()}
        rescalings = [inputs[name].compute_rescaling([reader]) for name, reader in readers.items()]
        warnings = [warning for preprocessor in inputs.values() for warning in preprocessor.warnings]
        return cls(metadata, readers, rescalings, note, warnings)

    @property
    def reference(self) -> ImageReader:
        """The reader of the first modality."""
        return next(iter(self.readers.values()))

    @property
    def native_grid(self) -> Grid:
        """The grid of the output."""
        return self.reference.grid_pair.native

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the method's input, after resampling."""
        return self.reference.grid_pair.grid.shape

    @contextmanager
    def open_input(self) -> Iterator[PredictionInput]:
        """Yield the rescaled imagery, with a filter that skips the regions without data."""
        crop = max(config.crop for config in self.metadata.config.member_configs or [self.metadata.config])
        with open_imagery(self.readers, min_cached_rows=2 * crop) as raw_imagery:
            imagery = rescale_imagery(raw_imagery, self.rescalings)

            def has_data(rows: slice, columns: slice) -> bool:
                nodata_mask = imagery.get_nodata_mask((rows, columns))
                return nodata_mask is None or not nodata_mask.all()

            yield imagery, has_data

    def resample_chunks(self, chunks: Iterator[PredictionChunk], with_scores: bool) -> Generator[PredictionChunk]:
        """Give each pixel of the native grid the prediction at its center, unless that pixel has no data."""
        native = self.native_grid
        if native == self.reference.grid_pair.grid:
            yield from chunks
            return
        source_rows, source_columns = (
            ((np.arange(native_size) + 0.5) * size / native_size).astype(np.intp)
            for native_size, size in zip(native.shape, self.shape, strict=True)
        )
        native_readers = {modality: get_native_reader(reader) for modality, reader in self.readers.items()}
        with open_imagery(native_readers, min_cached_rows=0) as native_imagery:
            for chunk in chunks:
                top, bottom = np.searchsorted(source_rows, (chunk.rows.start, chunk.rows.stop)).tolist()
                for offsets in iter_row_slices(bottom - top, native.width * len(self.metadata.classes)):
                    rows = slice(top + offsets.start, top + offsets.stop)
                    index = np.ix_(source_rows[rows] - chunk.rows.start, source_columns)
                    classes = chunk.classes[index]
                    if (nodata_mask := native_imagery.get_nodata_mask(rows)) is not None:
                        classes[nodata_mask] = NO_PREDICTION
                    scores = chunk.scores[:, *index] if with_scores and chunk.scores is not None else None
                    yield HostChunk(rows, classes, scores)
