"""Settings for the processes that are our own: the command's, and its workers'."""

import ctypes
import gc
import os
import platform

# Of glibc's `mallopt`, by the variable through which a user may have set each already.
_THRESHOLDS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
_KEPT_BYTES = 10**9
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def tune_process() -> None:
    """Make imports and large allocations cheaper. Call it before torch is imported."""
    # At the default of 700, collections take an eighth of the time that importing torch does.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Or glibc would hand each large tensor back to the system, and fault the next one in.
    if platform.libc_ver()[0] == "glibc":
        for variable, option in _THRESHOLDS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        # torch then asks for huge pages, with which a new tensor takes far fewer page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def return_freed_memory() -> None:
    """Give the system what glibc has kept, which would otherwise lie idle beside the next stage."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
