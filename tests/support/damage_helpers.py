"""Damages files, and makes writes fail."""

import os
import resource
from contextlib import contextmanager
from pathlib import Path


def _edit_content(edit):
    """Return a function that applies `edit` to the bytes of a file, and restores its modification time."""

    def damage_file(path):
        stat = path.stat()
        path.write_bytes(edit(path.read_bytes()))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    return damage_file


def _flip_digit_bit(content):
    """Flip one bit of the first digit in the second half, so that a text file remains valid."""
    offset = next(index for index in range(len(content) // 2, len(content)) if content[index] in b"23456789")
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


DAMAGE_FUNCTIONS = {
    "missing": Path.unlink,
    "emptied": _edit_content(lambda content: b""),
    "truncated": _edit_content(lambda content: content[:-9]),
    "zeroed": _edit_content(lambda content: content[: len(content) // 2].ljust(len(content), b"\0")),
    "bit flipped": _edit_content(_flip_digit_bit),
}


@contextmanager
def limit_file_size(byte_count):
    """Apply `ulimit -f` to this process within the block."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
