"""Decoding of mask values or colors to label codes, according to the keys of a source's `labels`."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.alpha import find_alpha_index
from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.io.mask_validity import (
    NODATA_KEY,
    TRANSPARENT_KEY,
    get_invalid_masks,
    get_opaque_mask,
    has_constant_patch,
    is_one_hot,
    make_ambiguous_validity_error,
)
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.io.warp import GridPair, warp_codes
from rslossbench.errors import UserError

WILDCARD_KEY = "*"

_SPECIAL_KEYS = (WILDCARD_KEY, NODATA_KEY, TRANSPARENT_KEY)
_NUMBER_PATTERN = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_MAX_LISTED_VALUES = 5
_MAX_COUNTED_VALUES_PER_CHUNK = 100_000


class NotGrayscaleError(UserError):
    """A mask that is read by value has channels that differ."""


@dataclass(frozen=True)
class MaskKey:
    """A parsed key of `labels`.

    Attributes:
        text: The key as written.
        ranges: One closed interval for a value key, or one each for red, green and blue for a color key.
    """

    text: str
    ranges: tuple[tuple[float, float], ...]

    @property
    def is_color(self) -> bool:
        """Whether the key matches RGB colors rather than values."""
        return len(self.ranges) == 3

    @property
    def is_exact(self) -> bool:
        """Whether the key matches a single value or color."""
        return not any(low < high for low, high in self.ranges)

    def match_pixels(self, channels: NDArray[Any]) -> NDArray[np.bool_]:
        """Return the [H, W] mask of the matching pixels in `channels`, of shape [channels, H, W]."""
        channel_masks = map(_is_in_range, channels, self.ranges)
        mask = next(channel_masks)
        for channel_mask in channel_masks:
            mask &= channel_mask
        return mask

    def overlaps(self, other: "MaskKey") -> bool:
        """Return whether a value or color can match both keys."""
        range_pairs = zip(self.ranges, other.ranges, strict=True)
        return all(low <= other_high and other_low <= high for (low, high), (other_low, other_high) in range_pairs)


def _is_in_range(values: NDArray[Any], bounds: tuple[float, float]) -> NDArray[np.bool_]:
    low, high = bounds
    if math.isnan(low):
        return np.asarray(np.isnan(values))
    if values.dtype.kind != "f":  # integer bounds avoid promoting the mask to float
        low, high = math.ceil(min(max(low, -(2**64)), 2**64)), math.floor(max(min(high, 2**64), -(2**64)))
    elif low != high:  # float32 would round an exclusive bound back to its threshold
        values = values.astype(np.float64)
    with np.errstate(over="ignore"):  # a bound may exceed the range of float32
        return np.asarray(values == low if low == high else (values >= low) & (values <= high))


def parse_mask_keys(keys: Iterable[int | str], context: str) -> list[MaskKey]:
    """Parse and validate the keys of a source's `labels`.

    Args:
        keys: Values, ranges, thresholds or colors. `WILDCARD_KEY`, `NODATA_KEY` and `TRANSPARENT_KEY` are skipped.
        context: The owner of the labels, for error messages.

    Returns:
        The parsed keys, in order.

    Raises:
        UserError: If a key is malformed, two keys overlap, or values and colors are mixed.
    """
    mask_keys = [_parse_mask_key(str(key), context) for key in keys if key not in _SPECIAL_KEYS]
    if len({key.is_color for key in mask_keys}) > 1:
        raise UserError(f"The labels of {context} mix numbers and colors. Use only one type of key.")
    for first, second in itertools.combinations(mask_keys, 2):
        if first.overlaps(second):
            raise UserError(f"In the labels of {context}, {first.text!r} and {second.text!r} overlap. Narrow one key.")
    return mask_keys


def _parse_mask_key(text: str, context: str) -> MaskKey:
    key = text.replace(" ", "").lower()
    if match := re.fullmatch(r"#([0-9a-f]{6})(?:~(\d+))?", key):
        tolerance = int(match[2] or 0)
        return MaskKey(text, tuple((level - tolerance, level + tolerance) for level in bytes.fromhex(match[1])))
    if match := re.fullmatch(r"[\[(]?(\d+),(\d+),(\d+)[\])]?", key):
        return MaskKey(text, tuple((int(level), int(level)) for level in match.groups()))
    if re.fullmatch(f"{_NUMBER_PATTERN}|nan|-?inf", key):
        return MaskKey(text, ((float(key), float(key)),))
    if match := re.fullmatch(rf"{_NUMBER_PATTERN}(?:-|\.\.){_NUMBER_PATTERN}", key):
        low, high = map(float, match.groups())
        if low <= high:
            return MaskKey(text, ((low, high),))
    if match := re.fullmatch(f"([<>])(=?){_NUMBER_PATTERN}", key):
        infinity = math.inf if match[1] == ">" else -math.inf
        bound = float(match[3]) if match[2] else math.nextafter(float(match[3]), infinity)
        return MaskKey(text, ((min(bound, infinity), max(bound, infinity)),))
    raise UserError(
        f"In the labels of {context}, the key {text!r} is not a value (255), a range ('128-255'), "
        "a threshold ('>127'), a color ('#3C1098' or '#3C1098~20'), '*', 'nodata' or 'transparent'."
    )


class MaskDecoder:
    """Converts the pixels of a mask to label codes.

    Args:
        keys: The result of `parse_mask_keys`.
        codes_by_key: The code for the text of each key, and optionally for `WILDCARD_KEY`, `NODATA_KEY` and
            `TRANSPARENT_KEY`.
        source_masks: All masks of the source, which show whether its invalid pixels may stand for a class. If there are
            none, pixels for which that is ambiguous are decoded by their stored values.
    """

    def __init__(
        self, keys: Sequence[MaskKey], codes_by_key: Mapping[str, int], source_masks: Sequence[RasterSource] = ()
    ) -> None:
        self._key_codes = [(key, codes_by_key[key.text]) for key in keys]
        self._codes_by_key = codes_by_key
        self._wildcard_code = codes_by_key.get(WILDCARD_KEY)
        self._by_color = any(key.is_color for key in keys)
        self._source_masks = source_masks
        self._confirmed_codes: set[int] = set()  # of labels that are known to occur on valid pixels

    @contextmanager
    def open(
        self, raster: RasterSource, grid_pair: GridPair, fill: int = 0
    ) -> Iterator[Callable[[slice], NDArray[np.uint8]]]:
        """Open a mask for reading on a scene's grid.

        Args:
            raster: The mask.
            grid_pair: The scene's grids.
            fill: The code of pixels that are outside the mask's extent, or that it marks as invalid.

        Yields:
            A function from a slice of rows of `grid_pair.grid` to their codes, of shape [rows, W]. It raises
            `UserError` for a value that no key matches, and for invalid pixels that may stand for a class.
        """
        source_grid = grid_pair.align_grid(raster.metadata.grid, raster.name)
        with raster.open() as read_window:

            def read_codes(rows: slice, columns: slice) -> NDArray[np.uint8]:
                values, file_mask = read_window(rows, columns)
                channels = self._extract_channels(raster, values)
                codes, is_matched = self._look_up_codes(channels)
                invalid_masks = get_invalid_masks(raster.metadata, values, file_mask)
                if NODATA_KEY in invalid_masks and NODATA_KEY not in self._codes_by_key:
                    invalid_masks[NODATA_KEY] &= ~self._match_named_nodata(raster, channels, invalid_masks[NODATA_KEY])
                for key, is_invalid in invalid_masks.items():
                    if key in self._codes_by_key:
                        codes[is_invalid] = self._codes_by_key[key]
                    elif self._is_unlabelled(raster, key, codes[is_invalid], is_matched[is_invalid], fill):
                        codes[is_invalid] = fill
                    is_matched |= is_invalid
                if not is_matched.all():
                    raise self.make_unknown_values_error(raster)
                return codes

            yield lambda rows: warp_codes(read_codes, source_grid, grid_pair.grid, rows, fill)

    def format_unknown_values(self, raster: RasterSource) -> str:
        """List the most frequent values that no key matches, with their pixel counts in the entire raster."""
        counts = count_values(raster, self._by_color, lambda channels: ~self._look_up_codes(channels)[1])
        text = ", ".join(f"{value} ({count:,} pixels)" for value, count in counts.most_common(_MAX_LISTED_VALUES))
        omitted_count = len(counts) - _MAX_LISTED_VALUES
        return f"{text} and {omitted_count:,} more values" if omitted_count > 0 else text

    def make_unknown_values_error(self, raster: RasterSource) -> UserError:
        """Return the error for a mask with values that no key matches."""
        sentences = [f"{raster.name} contains {self.format_unknown_values(raster)}, which no key of labels matches."]
        if raster.metadata.palette is not None and not self._by_color:
            sentences.append("The file has a palette, so numeric keys are palette indices.")
        sentences.append("Map each value to a class or to 'ignore'. For a JPEG or antialiased mask,")
        if self._by_color:
            sentences.append("give each color a tolerance, as in '#3C1098~40', and add '*' = 'ignore'.")
        else:
            sentences.append("use ranges or thresholds, as in '<128' and '>=128'.")
        return UserError(" ".join(sentences))

    def _extract_channels(self, raster: RasterSource, values: NDArray[Any]) -> NDArray[Any]:
        return _extract_mask_channels(raster, values, self._by_color)

    def _look_up_codes(self, channels: NDArray[Any]) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """Return the code of each pixel, and the mask of the pixels that a key matches."""
        codes = np.zeros(channels.shape[1:], dtype=np.uint8)
        is_matched = np.zeros(channels.shape[1:], dtype=np.bool_)
        for key, code in self._key_codes:
            key_mask = key.match_pixels(channels)
            codes |= key_mask.view(np.uint8) * np.uint8(code)
            is_matched |= key_mask
        if self._wildcard_code is not None:
            codes[~is_matched] = self._wildcard_code
            is_matched[:] = True
        return codes, is_matched

    def _match_named_nodata(
        self, raster: RasterSource, channels: NDArray[Any], is_nodata: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Return the nodata pixels that keep their label, because a key names exactly their value."""
        is_named = np.zeros_like(is_nodata)
        for key, code in self._key_codes:
            if key.is_exact and (key_mask := key.match_pixels(channels) & is_nodata).any():
                # A transparent and an opaque palette entry can have the same color. The key then names the opaque one.
                is_palette_color = self._by_color and raster.metadata.palette is not None
                if not (is_palette_color and self._has_valid_pixels(raster, code)):
                    is_named |= key_mask
        return is_named

    def _is_unlabelled(
        self, raster: RasterSource, key: str, codes: NDArray[np.uint8], is_matched: NDArray[np.bool_], fill: int
    ) -> bool:
        """Return whether invalid pixels of the kind `key`, whose stored values have `codes`, are unlabelled.

        Raises:
            UserError: If they may be the only pixels of a class, as the transparent background of an overlay is.
        """
        hidden_codes = set(np.flatnonzero(np.bincount(codes[is_matched])).tolist()) - {fill}
        for code in hidden_codes - self._confirmed_codes:
            if any(self._has_valid_pixels(mask, code) for mask in dict.fromkeys([raster, *self._source_masks])):
                self._confirmed_codes.add(code)
            elif not self._source_masks:
                return not is_matched.all()
            else:
                label_keys = " or ".join(repr(text) for text, value in self._codes_by_key.items() if value == code)
                raise make_ambiguous_validity_error(raster, key, f"the label of {label_keys} occurs nowhere else")
        if self._source_masks and key == TRANSPARENT_KEY and len(self._codes_by_key) == 1 and not is_matched.all():
            raise make_ambiguous_validity_error(raster, key, "labels has only one key")
        return True

    def _has_valid_pixels(self, raster: RasterSource, code: int) -> bool:
        """Return whether `raster` has the label `code` outside its invalid pixels and their antialiased edges."""
        exact_keys = [key for key, key_code in self._key_codes if key_code == code and key.is_exact]
        height, width = raster.metadata.grid.shape
        with raster.open() as read_window:
            for rows in iter_row_slices(height, width * raster.metadata.band_count):
                values, file_mask = read_window(rows, slice(None))
                channels = self._extract_channels(raster, values)
                codes, is_matched = self._look_up_codes(channels)
                is_candidate = is_matched & (codes == code) & get_opaque_mask(raster.metadata, values, file_mask)
                has_exact_match = any((key.match_pixels(channels) & is_candidate).any() for key in exact_keys)
                if has_exact_match or has_constant_patch(channels, is_candidate):
                    return True
        return False


def count_values(
    raster: RasterSource, by_color: bool, select_pixels: Callable[[NDArray[Any]], NDArray[np.bool_]] | None = None
) -> Counter[str]:
    """Count the pixels of a mask by value or color.

    Args:
        raster: The mask.
        by_color: Whether to count RGB colors instead of values.
        select_pixels: A function from [channels, H, W] values to the [H, W] mask of the pixels to count.
            It selects among the valid pixels. By default, all pixels are counted.

    Returns:
        The pixel counts, with each value or color formatted as a key of `labels`. Transparent pixels are counted
        under `TRANSPARENT_KEY`.

    Raises:
        NotGrayscaleError: If `by_color` is false and the channels differ.
    """
    counts: Counter[str] = Counter()
    height, width = raster.metadata.grid.shape
    with raster.open() as read_window:
        for rows in iter_row_slices(height, width * raster.metadata.band_count):
            window = read_window(rows, slice(None))
            channels = _extract_mask_channels(raster, window[0], by_color)
            is_selected = select_pixels(channels) if select_pixels else np.ones(channels.shape[1:], dtype=np.bool_)
            for key, is_invalid in get_invalid_masks(raster.metadata, *window).items():
                if select_pixels or key == TRANSPARENT_KEY:
                    is_selected &= ~is_invalid
                if not select_pixels and key == TRANSPARENT_KEY:
                    counts[key] += int(is_invalid.sum())
            pixels = channels.reshape(len(channels), -1) if is_selected.all() else channels[:, is_selected]
            packed_pixels = np.array([2**16, 2**8, 1], dtype=np.int32) @ pixels if by_color else pixels[0]
            values, value_counts = np.unique(packed_pixels, return_counts=True)
            order = np.argsort(-value_counts, kind="stable")[:_MAX_COUNTED_VALUES_PER_CHUNK]
            for value, count in zip(values[order], value_counts[order].tolist(), strict=True):
                counts[f"#{value:06X}" if by_color else str(value).removesuffix(".0")] += count
    return counts


def _extract_mask_channels(raster: RasterSource, values: NDArray[Any], by_color: bool) -> NDArray[Any]:
    """Convert [H, W, bands] values to [3, H, W] colors, or to [1, H, W] values or one-hot indices, without alpha."""
    band_count = values.shape[2]
    if not by_color and is_one_hot(values):
        return np.asarray(values.argmax(axis=2)[None])
    if band_count > 4:
        raise UserError(
            f"{raster.name} has {band_count} bands, but a mask has one band, is RGB, or is one-hot with exactly one 1 "
            "per pixel. Is it an image?"
        )
    if band_count == 2 and find_alpha_index(raster.metadata) is None and (values[..., 1] != 255).any():
        raise UserError(
            f"{raster.name} has two bands, but a mask has one, or is one-hot with exactly one 1 per pixel. "
            "Save each band as a separate source's mask."
        )
    if by_color and raster.metadata.palette is not None:
        return np.asarray(raster.metadata.palette.T.take(values[..., 0], axis=1, mode="clip"))
    channels = np.ascontiguousarray(values[..., : 3 if band_count >= 3 else 1].transpose(2, 0, 1))
    if channels.dtype == np.bool_:
        channels = channels.view(np.uint8)
    if not by_color:
        if len(channels) > 1 and (channels[1:] != channels[0]).any():
            raise NotGrayscaleError(
                f"{raster.name} is a color image, but the keys of labels are numbers. Use '#RRGGBB' keys instead."
            )
        return channels[:1]
    if channels.dtype != np.uint8:
        raise UserError(
            f"{raster.name} contains {channels.dtype} values, not 8-bit colors. Use numeric keys in labels."
        )
    return np.broadcast_to(channels, (3, *channels.shape[1:]))
