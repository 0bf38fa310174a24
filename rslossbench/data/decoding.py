"""Decodes one scene into imagery and label codes, in row chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_json
from rslossbench.data.cache import ArrayCache, ArrayChunks
from rslossbench.data.io.grid import Grid, iter_row_slices
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.vector.shapes import make_rasterizer
from rslossbench.data.io.warp import GridPair, warp_codes
from rslossbench.data.scenes import Array, Imagery, LabelledScene
from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.labels.table import UNLABELLED

type Codes = NDArray[np.uint8]

_MAX_SHORT_ROW_LENGTH = 512


def create_image_readers(dataset: Dataset, scene: Scene, modalities: Sequence[str]) -> dict[str, ImageReader]:
    """Return a reader for each modality of `scene`, all on the same grid."""
    grid_pair = dataset.get_grid_pair(scene)
    return {name: ImageReader(scene.rasters[name], scene.get_reading(name), grid_pair) for name in modalities}


def get_labels_identity(source: Source, scene: Scene) -> dict[str, Any]:
    """Return everything except the imagery that determines a scene's label codes, as JSON values."""
    return {
        "mask": scene.mask_raster and scene.mask_raster.content_hash,
        "codes": source.codes_by_key,
        "shapes": [[shapes.content_hash, list(map(source.get_label_code, shapes.labels))] for shapes in scene.shapes],
        "zone": scene.zone and scene.zone.hex(),
    }


def iter_code_chunks(source: Source, scene: Scene, grid_pair: GridPair) -> Iterator[Codes]:
    """Yield the label codes of the scene's mask and shapes as [rows, W] chunks, from top to bottom."""
    grid = grid_pair.grid
    rasterizers = [shapes.make_rasterizer(source.get_label_code, grid_pair.native, grid) for shapes in scene.shapes]
    fill_code = source.codes_by_key.get("0", UNLABELLED)
    with ExitStack() as stack:
        read_mask, read_cost = None, 1.0
        if mask := scene.mask_raster:
            read_mask = stack.enter_context(source.mask_decoder.open(mask, grid_pair))
            mask_grid = grid_pair.align_grid(mask.metadata.grid, mask.name)
            read_cost = mask.metadata.band_count * grid_pair.estimate_read_cost(mask_grid)
        for rows in iter_row_slices(grid.height, grid.width * read_cost):
            codes = read_mask(rows) if read_mask else np.full(grid.get_window(rows).shape, fill_code, dtype=np.uint8)
            for rasterize in rasterizers:
                rasterize(codes, rows)
            yield codes


@dataclass(frozen=True, eq=False)
class SceneDecoder:
    """Decodes one scene of one source through `cache`. `readers` has one entry for each selected modality."""

    source: Source
    scene: Scene
    readers: dict[str, ImageReader]
    cache: ArrayCache
    on_disk: bool

    @property
    def grid_pair(self) -> GridPair:
        """The scene's native grid, and the grid that it is decoded on."""
        return next(iter(self.readers.values())).grid_pair

    @cached_property
    def imagery_key(self) -> str:
        """The hashes of the decoded imagery. Sources that label the same image have the same value."""
        return "".join(reader.content_key for reader in self.readers.values())

    @cached_property
    def scene_key(self) -> str:
        """A hash of the decoded imagery and labels."""
        labels_identity = get_labels_identity(self.source, self.scene)
        return hash_json([self.imagery_key, self.grid_pair.native.identity, labels_identity])

    def decode_imagery(self) -> Imagery:
        """Return the scene's imagery in its stored units."""
        rasters, masks = {}, []
        for modality, reader in self.readers.items():
            arrays = self._get_cached_arrays(reader.content_key, partial(_iter_image_chunks, reader))
            rasters[modality] = arrays["values"]
            if "valid" in arrays:
                masks.append(arrays["valid"])
        names = next(iter(self.readers.values())).band_names
        return Imagery(rasters, masks, band_names=names.standard_names, date_count=names.date_count)

    def decode_scene(self) -> LabelledScene:
        """Return the imagery and the label codes. Pixels without data or outside the scene's zone are unlabelled."""
        return self._decoded_scene

    @cached_property
    def _decoded_scene(self) -> LabelledScene:
        imagery = self.decode_imagery()
        scene = self._create_scene(imagery, self.scene_key, partial(self._iter_masked_codes, imagery))
        if self.scene.zone is None or self.source.split != "train":
            return scene
        # A training crop extends beyond its labelled pixels, and must not include the imagery of held-out blocks.
        zone_mask = self._get_cached_arrays(f"{self.scene_key} zone", self._iter_zone_chunks)["zone"]
        return replace(scene, imagery=replace(imagery, masks=[*imagery.masks, zone_mask]))

    def exclude_overlaps(self, overlaps: Sequence[tuple["SceneDecoder", Grid]]) -> LabelledScene:
        """Return the decoded scene without the labels of the pixels that other scenes label.

        Args:
            overlaps: The other scenes, each with its grid in coordinates that are comparable with this scene's.
        """
        scene = self.decode_scene()
        if not overlaps:
            return scene

        def iter_codes() -> Iterator[Codes]:
            readers = [(_make_code_reader(decoder.decode_scene().codes), grid) for decoder, grid in overlaps]
            for rows in self._iter_row_slices(max(self.grid_pair.estimate_read_cost(grid) for _, grid in overlaps)):
                codes = np.array(scene.codes[rows])
                for read_codes, grid in readers:
                    codes[warp_codes(read_codes, grid, self.grid_pair.grid, rows) != UNLABELLED] = UNLABELLED
                yield codes

        key = hash_json([self.scene_key, *(decoder.scene_key for decoder, _ in overlaps)])
        return self._create_scene(scene.imagery, key, iter_codes)

    def _get_cached_arrays(self, key: str, iter_chunks: Callable[[], ArrayChunks]) -> Mapping[str, Array]:
        return self.cache.get_or_create(key, self.grid_pair.grid.height, iter_chunks, self.on_disk)

    def _iter_row_slices(self, read_cost: float = 1) -> Iterator[slice]:
        return iter_row_slices(self.grid_pair.grid.height, self.grid_pair.grid.width * read_cost)

    def _create_scene(self, imagery: Imagery, key: str, iter_codes: Callable[[], Iterable[Codes]]) -> LabelledScene:
        """Cache the label codes and their pixel counts under `key`."""
        code_count = len(self.source.distinct_labels) + 1

        def iter_chunks() -> ArrayChunks:
            for codes in iter_codes():
                row_counts = _count_labelled_pixels(codes)
                # Every cached array has one entry per row, so a chunk's histogram is stored in its first row.
                histograms = np.zeros((len(codes), code_count), dtype=np.int32)
                histograms[0] = [np.count_nonzero(codes == code) for code in range(code_count)]
                yield {"codes": codes, "row_counts": row_counts, "histograms": histograms}

        arrays = self._get_cached_arrays(f"{key} {code_count}", iter_chunks)
        return LabelledScene(imagery, arrays["codes"], arrays["row_counts"][:], arrays["histograms"][:].sum(axis=0))

    def _iter_masked_codes(self, imagery: Imagery) -> Iterator[Codes]:
        top = 0
        for codes in iter_code_chunks(self.source, self.scene, self.grid_pair):
            rows = slice(top, top + len(codes))
            top = rows.stop
            if (nodata_mask := imagery.get_nodata_mask(rows)) is not None:
                codes *= ~nodata_mask
            if self.scene.zone is not None:
                codes *= self._rasterize_zone(rows)
            yield codes

    def _iter_zone_chunks(self) -> ArrayChunks:
        return ({"zone": self._rasterize_zone(rows)} for rows in self._iter_row_slices())

    def _rasterize_zone(self, rows: slice) -> NDArray[np.bool_]:
        import shapely

        zone_mask = np.zeros(self.grid_pair.grid.get_window(rows).shape, dtype=np.uint8)
        polygons = np.array([shapely.from_wkb(self.scene.zone)])
        make_rasterizer(polygons, np.ones(1, dtype=int), self.grid_pair.native, self.grid_pair.grid)(zone_mask, rows)
        return zone_mask.view(np.bool_)


def _count_labelled_pixels(codes: Codes) -> NDArray[np.int32]:
    """Return the count of each row. One call per row is faster for long rows, since it needs no temporary array."""
    is_wide = codes.shape[1] > _MAX_SHORT_ROW_LENGTH
    return np.array(list(map(np.count_nonzero, codes)) if is_wide else np.count_nonzero(codes, axis=1), dtype=np.int32)


def _iter_image_chunks(reader: ImageReader) -> ArrayChunks:
    with reader.open() as read_rows:
        for rows in iter_row_slices(reader.grid_pair.grid.height, reader.values_per_row):
            values, valid_mask = read_rows(rows)
            yield {"values": values} if valid_mask is None else {"values": values, "valid": valid_mask}


def _make_code_reader(codes: Array) -> Callable[[slice, slice], NDArray[Any]]:
    return lambda rows, columns: codes[rows, columns]
