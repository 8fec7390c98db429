"""Tells PyTorch's send and recv from isend and irecv, so that they need no thread.

A backend gets the same call from both, and only the stack shows who waits at once.
"""

import sys
from types import FrameType

_C10D = "torch.distributed.distributed_c10d"
# The others are those of torch.compiler.disable.
_PASSED_THROUGH = ("muster.", "torch._compile", "torch._dynamo.")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_in_send() -> bool:
    """False if any other code lies between, as that may not wait at once."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame).startswith(_PASSED_THROUGH):
        frame = frame.f_back
    if frame is None or (caller := frame.f_back) is None:
        return False
    is_pytorchs = _module_of(frame) == _module_of(caller) == _C10D
    return is_pytorchs and caller.f_code.co_name in ("send", "recv")
