"""Makes the C library reuse the memory of freed CPU tensors, as a GPU's allocator does."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for mallopt
_REUSED_BYTES = 2**28


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, which must fault in and zero each page again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, _REUSED_BYTES)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
