"""The commands `muster` and `musterd`, which are programs inside the package.

It stands apart so that they start without importing that, and NumPy with it.
"""

import os
import signal
import sys


def _become(program: str) -> None:
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "muster", program)
    os.execv(path, [path, *sys.argv[1:]])


def muster() -> None:
    _become("muster")


def musterd() -> None:
    _become("musterd")
