"""The checked path's own threads."""

import threading
from collections.abc import Callable

_NAME = "muster"


def start(function: Callable[[], object]) -> None:
    try:
        threading.Thread(target=function, name=_NAME, daemon=True).start()
    except RuntimeError:  # Some releases of Python start none in their exit hooks.
        function()


def is_own() -> bool:
    """Whether this is one of muster's, as those that run a Handle's callbacks are."""
    return threading.current_thread().name == _NAME
