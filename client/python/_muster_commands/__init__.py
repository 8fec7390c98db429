"""The commands `muster` and `musterd`, which are programs inside the package.

It stands apart so that they start without importing that, and NumPy with it.
"""

import os
import signal
import sys


def offer_gpu_libraries() -> None:
    """Names the CUDA and NCCL that pip has installed, which are on no library path."""
    folders = [
        os.path.abspath(os.path.join(root, "nvidia", package, "lib"))
        for root in sys.path
        for package in ("cu13", "cuda_runtime", "nccl")
    ]
    found = ":".join(filter(os.path.isdir, folders))
    if found and not os.environ.get("MUSTER_GPU_LIBRARY_PATH"):
        os.environ["MUSTER_GPU_LIBRARY_PATH"] = found


def _become(program: str) -> None:
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    offer_gpu_libraries()
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "muster", program)
    os.execv(path, [path, *sys.argv[1:]])


def muster() -> None:
    _become("muster")


def musterd() -> None:
    _become("musterd")
