"""Selects indices."""


def get_evenly_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `length`."""
    count = min(length, max_count)
    return [int((index + 0.5) * length / count) for index in range(count)]
