"""Training scripts to read, run and copy. They need only the standard library and their framework."""

import atexit
import ctypes
import gc
import sys

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_process() -> None:
    # A framework's import makes a million objects that live to the end. Searching them for garbage, as they
    # arrive and again at exit, doubles the time that a workload takes to start and stop.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    # glibc gives each large tensor back to the kernel, which clears its pages again for the next step. On a CPU, that
    # takes a fifth of a step's time.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)


if sys.argv[:1] == ["-m"]:  # a workload is being started as a program, and is not imported into somebody's own
    tune_process()
