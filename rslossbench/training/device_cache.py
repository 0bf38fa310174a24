"""Caches scenes on the device, where crops and tiles are then extracted. The runs of a command share one upload."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rslossbench.data.cache import MappedArray
from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.scenes import Array, Imagery
from rslossbench.training.device import DeviceConfig


@dataclass(frozen=True, eq=False)
class DeviceSceneCache:
    """Rasters of any sizes in one device tensor.

    Attributes:
        values: [pixels, ...] values of all rasters, each in row-major order.
        layouts: Each raster's offset in `values`, its height and its width.
        device_config: The device of `values`.
        host_references: Weak references to the host arrays, whose callbacks evict this entry.
    """

    values: Tensor
    layouts: Sequence[tuple[int, int, int]]
    device_config: DeviceConfig
    host_references: list[object] = field(default_factory=list)

    def read_windows(
        self,
        corners: Sequence[tuple[int, int, int]],
        height: int,
        width: int,
        margin: int = 0,
        pads_with_zeros: bool = False,
    ) -> Tensor:
        """Return [N, height + 2 margin, width + 2 margin, ...] windows, with edges mirrored as on the host.

        Args:
            corners: Each window's raster index, and its top and left without the margin.
            height: The rows of a window without the margin.
            width: The columns of a window without the margin.
            margin: The additional pixels at each edge.
            pads_with_zeros: Whether [pixels] values are 0 beyond the edges.
        """
        table = np.array([(*self.layouts[index], top, left) for index, top, left in corners], dtype=np.int64)
        device_table = self.device_config.to_device(torch.from_numpy(table))
        offset, row_count, column_count, top, left = device_table.T[..., None]
        rows = top + torch.arange(-margin, height + margin, device=self.values.device)
        columns = left + torch.arange(-margin, width + margin, device=self.values.device)
        row_offsets = offset + _mirror_indices(rows, row_count) * column_count
        windows = self.values[row_offsets[:, :, None] + _mirror_indices(columns, column_count)[:, None]]
        if pads_with_zeros:
            windows *= ((rows >= 0) & (rows < row_count))[:, :, None] & ((columns >= 0) & (columns < column_count))[
                :, None
            ]
        return windows


def _mirror_indices(indices: Tensor, size: Tensor) -> Tensor:
    """Map `indices` into [0, size) by symmetric padding, as `Imagery.read_window` does with NumPy."""
    wrapped = indices % (2 * size)
    return torch.where(wrapped < size, wrapped, 2 * size - 1 - wrapped)


@dataclass(frozen=True)
class _HostRaster:
    arrays: Sequence[Array]
    """The decoded arrays that make up the raster."""
    upload_rows: Callable[[slice], Tensor]
    """Returns [rows, W, ...] values on the device."""
    rescaling: bytes = b""

    @property
    def key(self) -> Hashable:
        return *map(id, self.arrays), self.rescaling


_cache: dict[Hashable, DeviceSceneCache] = {}
"""An entry lasts until one of its host arrays is freed, which is when the command ends."""


def load_pixels(scenes: Sequence[Imagery], device_config: DeviceConfig, may_evict: bool) -> DeviceSceneCache | None:
    """Return the values of `Imagery.__getitem__` on the device, or None if they are streamed or do not fit.

    Args:
        scenes: The scenes, in the order of their indices.
        device_config: The target device.
        may_evict: Whether to clear a full cache for `scenes`. If False, a full cache leaves the result uncached.
    """

    def create_raster(imagery: Imagery) -> _HostRaster:
        rescaling = b"" if imagery.rescaling is None else imagery.rescaling.tobytes()
        arrays = [*imagery.rasters.values(), *imagery.masks]
        return _HostRaster(arrays, lambda rows: _upload_pixels(imagery, rows, device_config.device), rescaling)

    band_count = sum(scenes[0].bands.values())
    return _load_rasters(list(map(create_raster, scenes)), (band_count,), torch.float32, device_config, may_evict)


def load_codes(code_arrays: Sequence[Array], device_config: DeviceConfig) -> DeviceSceneCache | None:
    """Return [H, W] label codes on the device, or None if they do not fit."""

    def create_raster(codes: Array) -> _HostRaster:
        return _HostRaster([codes], lambda rows: _upload_array(codes[rows], device_config.device))

    return _load_rasters(list(map(create_raster, code_arrays)), (), torch.uint8, device_config, may_evict=False)


def _load_rasters(
    rasters: Sequence[_HostRaster],
    pixel_shape: tuple[int, ...],
    dtype: torch.dtype,
    device_config: DeviceConfig,
    may_evict: bool,
) -> DeviceSceneCache | None:
    arrays = [array for raster in rasters for array in raster.arrays]
    if not all(isinstance(array, np.ndarray | MappedArray) for array in arrays):
        return None
    key = (device_config.device, *(raster.key for raster in rasters))
    if cached_entry := _cache.get(key):
        return cached_entry
    unique_rasters = {raster.key: raster for raster in rasters}  # sources may share images
    layouts, pixel_count = {}, 0
    for raster_key, raster in unique_rasters.items():
        height, width = raster.arrays[0].shape[:2]
        layouts[raster_key] = pixel_count, height, width
        pixel_count += height * width
    byte_count = pixel_count * math.prod(pixel_shape) * dtype.itemsize
    if not device_config.has_free_memory(byte_count):
        return None
    cached_bytes = sum(entry.values.nbytes for entry in list(_cache.values()))
    fits_cache = device_config.has_free_memory(byte_count + cached_bytes)
    if may_evict and not fits_cache:
        _cache.clear()
    values = torch.empty(pixel_count, *pixel_shape, dtype=dtype, device=device_config.device)
    for raster, (offset, height, width) in zip(unique_rasters.values(), layouts.values(), strict=True):
        for rows in iter_row_slices(height, width * math.prod(pixel_shape)):
            values[offset + rows.start * width : offset + rows.stop * width] = raster.upload_rows(rows).flatten(0, 1)
    entry = DeviceSceneCache(values, [layouts[raster.key] for raster in rasters], device_config)
    if may_evict or fits_cache:
        if device_config.is_cuda:
            torch.cuda.current_stream(device_config.device).synchronize()  # other runs read it on other streams
        entry.host_references.extend(weakref.ref(array, lambda _: _cache.pop(key, None)) for array in arrays)
        _cache[key] = entry
    return entry


def _upload_pixels(imagery: Imagery, rows: slice, device: torch.device) -> Tensor:
    """Upload the bands in their stored dtype, often a quarter of the size of float32, and convert on the device."""
    values = torch.cat([_upload_array(raster[rows], device).float() for raster in imagery.rasters.values()], dim=-1)
    if (nodata_mask := imagery.get_nodata_mask(rows)) is not None:
        values.masked_fill_(_upload_array(nodata_mask, device)[..., None], torch.nan)
    if imagery.rescaling is not None:
        gain, offset = _upload_array(imagery.rescaling, device)
        values.mul_(gain).add_(offset)
    return values


def _upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    # A writable copy in native byte order, as torch.from_numpy requires.
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="))).to(device)
