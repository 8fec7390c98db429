"""Keeps torch.compile out of the backend's own code."""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T")

_SKIP = eval_frame._FrameAction.SKIP


def never_compiled(thing: T) -> T:
    """Marks a function, or a class's methods, and whatever those call.

    torch.compiler.disable would add to the time of every call, and import the
    compiler into programs that do not use it.
    """
    for each in vars(thing).values() if isinstance(thing, type) else [thing]:
        if isinstance(each, FunctionType):
            strategy = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
            eval_frame.set_code_exec_strategy(each.__code__, strategy)
    return thing
