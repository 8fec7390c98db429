"""Usage: replica.py LIBRARY SOCKET

One rank of a RunningJob. It does what that asks on the socket, until that closes.
"""

import contextlib
import sys
import time
from multiprocessing.connection import Client

import numpy as np
from libraries import LIBRARIES, Library
from targets import Case
from trials import TRIALS, Trial

MIN_CALLS, MAX_CALLS = 2, 1000


def any_rank(library: Library, says_so: bool = False) -> bool:
    """It is also a barrier."""
    votes = library.sum(library.tensor(np.array([says_so], np.float32)))
    return bool(np.asarray(votes)[0] > 0)


def times_of(library: Library, trial: Trial, budget: float) -> list[float]:
    """Barriers keep one rank's preparing and checking out of another's time."""
    times: list[float] = []
    deadline = time.monotonic() + budget
    is_enough = False
    while not is_enough:
        argument = trial.prepare()
        any_rank(library)
        start = time.perf_counter()
        result = trial.call(argument)
        times.append(time.perf_counter() - start)
        is_late = len(times) >= MIN_CALLS and time.monotonic() > deadline
        is_enough = any_rank(library, is_late or len(times) == MAX_CALLS)
        if not trial.is_right(result):
            sys.exit(f"{library.version} gave rank {library.rank} a wrong result")
        del result  # Or else the next call's time would include freeing it.
    return times


def main(name: str, address: str) -> None:
    library = LIBRARIES[name]()
    trials: dict[Case, Trial] = {}

    def answer(case: Case, seconds: float) -> list[float]:
        if case not in trials:
            trials[case] = TRIALS[case.kind](library, case)
            times_of(library, trials[case], 0)  # To warm it up.
        return times_of(library, trials[case], seconds)

    with Client(address) as driver, contextlib.suppress(EOFError):
        driver.send(library.version)
        while True:
            order = driver.recv()
            driver.send(answer(*order) if order else trials.clear())
    library.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
