"""Runs the tests of this folder, or those named, and removes all that they made.

They share one process because they share their images.
"""

import pathlib
import signal
import sys
import unittest

import engine

# Less than CTest allows, since that would kill this process.
TIME_LIMIT = 1200

if __name__ == "__main__":
    for stop in signal.SIGALRM, signal.SIGHUP, signal.SIGTERM:
        signal.signal(stop, signal.default_int_handler)
    signal.alarm(TIME_LIMIT)
    names = sorted(
        path.stem for path in pathlib.Path(__file__).parent.glob("*_test.py")
    )
    try:
        # Once, or every test would try again to build an image that cannot be built.
        engine.replica_image()
        unittest.main(module=None, argv=["docker", "-v", *(sys.argv[1:] or names)])
    finally:
        signal.alarm(0)
        engine.remove_everything()
