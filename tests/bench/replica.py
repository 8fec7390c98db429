"""Usage: replica.py FOLDER

One rank of a job. It times the cases in FOLDER/job.json, and writes FOLDER/RANK.json.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from libraries import LIBRARIES, Library
from targets import Case
from trials import TRIALS

WARM_UP_CALLS = 3
MIN_CALLS, MAX_CALLS = 5, 1000


def any_rank(library: Library, says_so: bool = False) -> bool:
    """It is also a barrier."""
    votes = library.sum(library.tensor(np.array([says_so], np.float32)))
    return bool(np.asarray(votes)[0] > 0)


def times_of(library: Library, case: Case, budget: float) -> list[float]:
    """Barriers keep one rank's preparing and checking out of another's time."""
    trial = TRIALS[case.kind](library, case)
    times: list[float] = []
    deadline = float("inf")
    while len(times) < WARM_UP_CALLS + MAX_CALLS:
        if len(times) == WARM_UP_CALLS:
            deadline = time.monotonic() + budget
        argument = trial.prepare()
        is_enough = (
            len(times) >= WARM_UP_CALLS + MIN_CALLS and time.monotonic() > deadline
        )
        if any_rank(library, is_enough):
            break
        start = time.perf_counter()
        result = trial.call(argument)
        times.append(time.perf_counter() - start)
        any_rank(library)
        if not trial.is_right(result):
            sys.exit(
                f"{library.version} gave rank {library.rank} a wrong result: {case}"
            )
        del result  # Or else the next call's time would include freeing it.
    return times[WARM_UP_CALLS:]


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    library = LIBRARIES[job["library"]]()
    times = [times_of(library, Case(*case), job["seconds"]) for case in job["cases"]]
    report = {"version": library.version, "times": times}
    (folder / f"{library.rank}.json").write_text(json.dumps(report))
    library.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
