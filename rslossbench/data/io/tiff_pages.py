"""TIFF files whose pages form one array, as tifffile, ImageJ, OME-TIFF, OpenCV and Pillow write them."""

import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rslossbench.data.io.array_formats import ArrayFormat, ArrayHeader, MappedArray
from rslossbench.data.io.gdal import GdalFile, ignore_georeference_warnings
from rslossbench.data.io.raster import BandMetadata, RasterMetadata
from rslossbench.errors import UserError

_BIGTIFF_VERSION = 43
_BUILT_IN_COMPRESSIONS = (1, 8, 32946)  # none and Deflate; tifffile needs another package for the others
_FLOATING_POINT_PREDICTOR = 3


def is_page_stack(path: Path) -> bool:
    """Return whether the raster of a TIFF is more than its first page. Overviews, masks and thumbnails do not count."""
    with suppress(OSError, ValueError, struct.error):  # GdalFile reports an unreadable file
        if not _has_second_page(path):
            return False
        import tifffile

        with tifffile.TiffFile(path) as file:
            if _is_truncated(file):  # the missing pages may be bands, so TiffPagesFormat must reject the file
                return True
            first_page, (first_series, *other_series) = file.pages.first, _select_series(file)
            is_first_page = first_series.keyframe.offset == first_page.offset and first_series.size == first_page.size
            return bool(other_series or not is_first_page)
    return False


def _has_second_page(path: Path) -> bool:
    """Read the pointer to the second page. Parsing the tags of every ordinary TIFF would slow down loading."""
    with path.open("rb", buffering=0) as file:
        header = file.read(16)
        order = "<" if header.startswith(b"II") else ">"
        is_bigtiff = struct.unpack_from(f"{order}2xH", header)[0] == _BIGTIFF_VERSION
        offset_code, count_code, tag_size = ("Q", "Q", 20) if is_bigtiff else ("I", "H", 12)
        [offset] = struct.unpack_from(order + ("8xQ" if is_bigtiff else "4xI"), header)
        file.seek(offset)
        [tag_count] = struct.unpack_from(order + count_code, file.read(8))
        file.seek(offset + struct.calcsize(order + count_code) + tag_count * tag_size)
        return bool(struct.unpack_from(order + offset_code, file.read(8))[0])


def _is_truncated(file: Any) -> bool:
    """Return whether the last readable page points to another page. tifffile only logs this."""
    file.filehandle.seek(file.pages.next_page_offset)
    return bool(file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize))


def _select_series(file: Any) -> list[Any]:
    """Return the series of pages, starting with the largest, except for masks, pyramid levels and thumbnails."""
    images = [series for series in file.series if not (series.keyframe.is_mask or series.keyframe.is_reduced)]
    largest = max(images, key=lambda series: series.size)
    page_counts: Counter[tuple[int, int]] = Counter()
    for series in images:
        page_counts[_get_page_size(series)] += len(series)

    def is_downsampled(series: Any) -> bool:
        """Return whether the pages of this size are one thumbnail, or one per full-size page."""
        size, full_size = _get_page_size(series), _get_page_size(largest)
        return size != full_size and page_counts[size] in (1, page_counts[full_size])

    return [largest, *(series for series in images if series is not largest and not is_downsampled(series))]


def _get_page_size(series: Any) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


class TiffPagesFormat(ArrayFormat):
    """A TIFF for which `is_page_stack` is true. It is memory-mapped if it is contiguous, or else loaded in full."""

    def read_headers(self) -> list[ArrayHeader]:
        """Return the header of the array that the pages form."""
        import tifffile

        with tifffile.TiffFile(self.path) as file:
            if _is_truncated(file):
                raise UserError(f"{self.path} is truncated after page {len(file.pages)}. Copy the file again.")
            all_series = _select_series(file)
            series, page = all_series[0], all_series[0].keyframe
            if len(all_series) == 1:
                shape = series.shape
            elif all(_is_band_series(other, page.shape) for other in all_series):
                shape = (sum(map(len, all_series)), *page.shape)
            else:
                shapes = ", ".join(str(list(other.shape)) for other in all_series[:3])
                raise UserError(
                    f"{self.path} contains several pages that are not the bands of one image, with the shapes "
                    f"{shapes}. Save each image as a separate file."
                )
            band = BandMetadata(np.result_type(*(other.dtype for other in all_series)).name)
            # tifffile names the first axis Q if the writer has not named it.
            bands_first = None if series.axes.startswith("Q") else series.axes.endswith("X")
            return [ArrayHeader("", tuple(shape), band, usual_bands_first=bands_first)]

    @contextmanager
    def open_array(self, header: ArrayHeader) -> Iterator[Any]:
        """Yield the mapped or loaded array."""
        import tifffile

        with tifffile.TiffFile(self.path) as file:
            all_series = _select_series(file)
            if len(all_series) == 1 and (offset := all_series[0].dataoffset) is not None:
                yield MappedArray(self.path, all_series[0].dtype.newbyteorder(file.byteorder), offset, header.shape)
                return
            self._validate_in_memory_size(header)
            pages = sorted((page for series in all_series for page in series), key=lambda page: page.index)
            array = np.empty((len(pages), *pages[0].shape), dtype=header.band.dtype)
            for index, page in enumerate(pages):
                array[index] = self._read_page(page)
            yield array.reshape(header.shape)

    def _read_page(self, page: Any) -> Any:
        if page.keyframe.compression in _BUILT_IN_COMPRESSIONS and page.keyframe.predictor < _FLOATING_POINT_PREDICTOR:
            return page.asarray()
        import rasterio

        with ignore_georeference_warnings(), rasterio.open(f"GTIFF_DIR:off:{page.offset}:{self.path}") as dataset:
            planes = dataset.read()
        return (np.moveaxis(planes, 0, -1) if page.keyframe.axes.endswith("S") else planes).reshape(page.shape)

    def complete_metadata(self, metadata: RasterMetadata) -> RasterMetadata:
        """Apply the georeference, nodata value, scale and offset of the first page, if the pages are bands."""
        import tifffile

        with tifffile.TiffFile(self.path) as file:
            if file.pages.first.shape != metadata.grid.shape:
                return metadata
        page_metadata = GdalFile(self.path).metadata
        band = replace(page_metadata.bands[0], dtype=metadata.dtype, name=None, color=None)
        return RasterMetadata.from_bands(page_metadata.grid, [band] * metadata.band_count)


def _is_band_series(series: Any, page_shape: tuple[int, ...]) -> bool:
    return (
        len(page_shape) == 2 and series.keyframe.shape == page_shape and (series.kind == "generic" or len(series) == 1)
    )
