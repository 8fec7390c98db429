"""The register of test cases, and what they share."""

import contextlib
import dataclasses
import re
from collections.abc import Callable

CASES = []


@dataclasses.dataclass
class Case:
    path: str
    function: Callable
    needs_gpu: bool
    # By rank, for those that are to end without returning.
    exit_codes: dict[int, int]
    # What rank 0 is to print.
    says: str
    # Whether its ranks are given the options of a cluster with a worker for each.
    has_cluster: bool

    @property
    def title(self):
        return self.function.__name__.replace("_", " ")


def case(path, needs_gpu=False, exit_codes=None, says="", has_cluster=False):
    """Registers a function of a Job, which runs on two ranks."""

    def register(function):
        CASES.append(
            Case(path, function, needs_gpu, exit_codes or {}, says, has_cluster)
        )
        return function

    return register


@contextlib.contextmanager
def fails(kind, ranks, text):
    try:
        yield
    except kind as error:
        assert error.ranks == ranks and re.search(text, str(error), re.S), repr(error)
    else:
        raise AssertionError(f"It has raised no {kind.__name__}.")
