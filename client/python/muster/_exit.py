"""What muster does when the interpreter exits."""

import weakref
from collections.abc import Callable


def at_exit(function: Callable[[], object]) -> None:
    """As atexit.register, but after the program's own hooks, which may use a group.

    Hooks run in reverse order, and PyTorch may import muster long after the program
    has registered its own. All finalizers share one hook, as old as the first of them.
    """
    weakref.finalize(function, function)
