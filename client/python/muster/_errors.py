"""The exceptions, and their way through the C++ SDK."""

import warnings
from collections.abc import Iterable
from typing import TypeAlias

# A status code's name, a message, and the ranks at fault.
Failure: TypeAlias = tuple[str, str, list[int]]


class _Base(RuntimeError):  # noqa: N818
    """muster.torch puts PyTorch's DistBackendError in its place.

    Python lets a class change a base of this kind, but not a built-in one.
    """


class Error(_Base):
    """The base of muster's exceptions.

    Attributes:
        code (str): The name of the status code, such as "UNAVAILABLE".
        ranks (list[int]): The ranks at fault. It is empty if none of them is in the
            group.
    """

    __module__ = "muster"

    def __init__(
        self, message: str, code: str = "UNKNOWN", ranks: Iterable[int] = ()
    ) -> None:
        super().__init__(message)
        self.code = code
        self.ranks = list(ranks)


class Mismatch(Error):  # noqa: N818
    """Replicas disagree, or one's argument is bad. The group stays usable."""

    __module__ = "muster"


class PeerLost(Error):  # noqa: N818
    """A replica or a daemon has died, frozen or left. The group is broken."""

    __module__ = "muster"


class Timeout(Error):  # noqa: N818
    """A live replica never came. The group is broken."""

    __module__ = "muster"


class Aborted(Error):  # noqa: N818
    """A replica has cancelled, aborted or been interrupted. The group is broken."""

    __module__ = "muster"


_CLASSES = {
    "INVALID_ARGUMENT": Mismatch,
    "UNAVAILABLE": PeerLost,
    "DEADLINE_EXCEEDED": Timeout,
    "CANCELLED": Aborted,
}


def make_error(code: str, message: bytes, ranks: list[int]) -> Error:
    return _CLASSES.get(code, Error)(message.decode(errors="replace"), code, ranks)


def text_of(error: BaseException | str) -> str:
    """Its message, in characters that UTF-8 has."""
    return str(error).encode(errors="backslashreplace").decode()


def warn(message: str) -> None:
    """No filter of warnings may hide it, or make it an exception on one rank alone."""
    warnings.showwarning(RuntimeWarning(message), RuntimeWarning, "muster", 0)


def describe(error: BaseException) -> Failure:
    """What the other replicas hear of an exception."""
    if isinstance(error, Error):
        return error.code, text_of(error), error.ranks
    return "UNKNOWN", f"it raised {type(error).__name__}: {text_of(error)}", []
