"""Samples of pixel values, from which value ranges are fitted and units are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.decoding import SceneDecoder
from rslossbench.data.io.images import ImageReader
from rslossbench.data.scenes import LabelledScene
from rslossbench.data.value_profile import MAX_SPECKLE_BANDS, ValueProfile

SCALED_DTYPE = "scaled"
"""Replaces the dtype of imagery with an explicit `scale`, which always belongs to the first range."""

_MAX_SAMPLED_SCENES = 64
_MAX_SAMPLED_ROWS = 256
_MAX_PIXELS_PER_ROW = 64
_SAMPLED_ROWS_PER_IMAGE = 4


@dataclass(frozen=True, eq=False)
class PixelValueSample:
    """A sample of the pixels of one modality, from one source or one image."""

    name: str
    """The subject of warnings and error messages."""
    dtype: str
    values: NDArray[np.float32]
    """[N, bands], all finite."""
    adjacent_values: NDArray[np.float32] | None = None
    """The pixel to the right of each pixel of `values`, if it was read."""
    scale: float = 1.0
    """The value of the key `scale` that gives `values`. It differs from 1 also if the file declares a scale."""

    @cached_property
    def profile(self) -> ValueProfile | None:
        """The distribution of each band, or None if the sample has only zeros."""
        return ValueProfile.from_values([self.dtype], self.values, self.adjacent_values)

    @property
    def magnitude(self) -> float:
        """The mean absolute value."""
        return float(abs(self.values).mean(dtype=np.float64)) if self.values.size else 0.0


def make_value_sample(
    name: str, reader: ImageReader, values: NDArray[np.float32], adjacent_values: NDArray[np.float32] | None = None
) -> PixelValueSample:
    """Create a sample from [N, bands] values that `reader` decoded, without the pixels that have NaN in any band."""
    scale = reader.reading.scale
    is_finite, factor = np.isfinite(values).all(axis=1), np.float32(scale or 1)
    return PixelValueSample(
        name,
        reader.range_dtype.name if scale is None else SCALED_DTYPE,
        values[is_finite] * factor,
        None if adjacent_values is None else adjacent_values[is_finite] * factor,
        scale or reader.scale_unit,
    )


def sample_scenes(name: str, reader: ImageReader, scenes: Sequence[LabelledScene], modality: str) -> PixelValueSample:
    """Sample labelled pixels at even intervals over scenes, rows and columns. `reader` is that of any scene."""
    band_count = scenes[0].imagery.bands[modality]
    empty_values = np.empty((0, band_count), dtype=np.float32)
    values, adjacent_values = [empty_values], [empty_values]
    labelled_scenes = [scene for scene in scenes if scene.labelled_count_by_row.any()]
    scene_indices = get_evenly_spaced_indices(len(labelled_scenes), _MAX_SAMPLED_SCENES)
    for scene_index in scene_indices:
        scene = labelled_scenes[scene_index]
        raster = scene.imagery.rasters[modality]
        for row, columns in _iter_labelled_positions(scene, _MAX_SAMPLED_ROWS // len(scene_indices)):
            values.append(raster[row, columns])
            if band_count <= MAX_SPECKLE_BANDS:
                adjacent_values.append(raster[row, (columns + 1) % raster.shape[1]])
    return make_value_sample(
        name,
        reader,
        np.concatenate(values, dtype=np.float32),
        np.concatenate(adjacent_values, dtype=np.float32) if band_count <= MAX_SPECKLE_BANDS else None,
    )


def sample_image(decoder: SceneDecoder, scene: LabelledScene, modality: str) -> PixelValueSample:
    """Sample a few rows of a scene that has labelled pixels."""
    raster, reader = scene.imagery.rasters[modality], decoder.readers[modality]
    rows = [raster[position] for position in _iter_labelled_positions(scene, _SAMPLED_ROWS_PER_IMAGE)]
    return make_value_sample(reader.raster.name, reader, np.concatenate(rows, dtype=np.float32))


def _iter_labelled_positions(scene: LabelledScene, max_row_count: int) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yield evenly spaced rows, each with evenly spaced columns of labelled pixels."""
    rows = np.flatnonzero(scene.labelled_count_by_row)
    for row in rows[get_evenly_spaced_indices(len(rows), max_row_count)]:
        columns = np.flatnonzero(scene.codes[row])
        yield row, columns[get_evenly_spaced_indices(len(columns), _MAX_PIXELS_PER_ROW)]
