import platform
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import rslossbench
from rslossbench._utils import allocator

from helpers import write_raster

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# glibc serves a block of 64 MiB with mmap, unless mmap is disabled. The heap lies below the program break.
ALLOCATION_SCRIPT = """
import ctypes, sys
from rslossbench._utils.allocator import allow_allocator_tuning, defer_malloc_trim, disable_malloc_trim

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p

def print_allocation_source():
    address = libc.malloc(ctypes.c_size_t(2**26))
    print("heap" if address < libc.sbrk(ctypes.c_ssize_t(0)) else "mmap")
    libc.free(ctypes.c_void_p(address))

with disable_malloc_trim():
    print_allocation_source()
allow_allocator_tuning()
print_allocation_source()
with disable_malloc_trim():
    print_allocation_source()
print_allocation_source()
with defer_malloc_trim():
    print_allocation_source()
    with disable_malloc_trim():
        pass
    print_allocation_source()
print_allocation_source()
assert "torch" not in sys.modules
"""


def test_disable_malloc_trim_applies_only_within_outermost_block_after_opt_in():
    output = subprocess.check_output([sys.executable, "-c", ALLOCATION_SCRIPT], text=True)
    assert output.split() == ["mmap", "mmap", "heap", "mmap", "mmap", "heap", "mmap"]


@pytest.mark.parametrize("is_allowed", [False, True])
def test_run_and_predict_call_mallopt_only_after_opt_in(is_allowed, monkeypatch):
    libc = Mock()
    monkeypatch.setattr(allocator, "ctypes", Mock(CDLL=lambda name: libc))
    monkeypatch.setattr(allocator, "_is_tuning_allowed", is_allowed)
    [run_directory] = rslossbench.run(dataset="tiny", steps=2, score="val", device="cpu").path
    assert libc.mallopt.called == is_allowed
    libc.mallopt.reset_mock()
    write_raster("scene.tif", np.ones((8, 8, 3), np.uint8))
    rslossbench.predict(run_directory, "scene.tif", out="map.tif", device="cpu")
    assert libc.mallopt.called == is_allowed
