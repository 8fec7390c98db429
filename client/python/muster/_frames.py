"""Which frames are the user's, and how errors name them. The native module calls it."""

import functools
import gc
import os
import sys
import sysconfig
import threading
from types import CodeType, FrameType
from typing import NamedTuple

_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
# What Python and PyTorch generate.
_GENERATED = ("<frozen ", "<eval_with_key>")
_MOST_FRAMES = 64


class Frame(NamedTuple):
    file: bytes
    line: int
    function: bytes
    in_library: bool


def _encoded(name: str) -> bytes:
    return name.encode(errors="backslashreplace")


def _is_librarys(path: str) -> bool:
    """Whether it is muster's, PyTorch's or the standard library's."""
    torch = getattr(sys.modules.get("torch"), "__file__", None)
    return (
        path.startswith((_OWN_FOLDER, *_GENERATED))
        or (torch is not None and path.startswith(os.path.dirname(torch) + os.sep))
        or (path.startswith(_STANDARD_FOLDER) and "-packages" + os.sep not in path)
        or os.sep + "torchinductor_" in path
    )


@functools.lru_cache(maxsize=4096)
def _short_name(path: str) -> bytes:
    """From the nearest folder of `sys.path`, as an import would name it."""
    folders = [os.path.join(os.path.abspath(x), "") for x in map(str, sys.path)]
    return _encoded(min([path, *map(path.removeprefix, folders)], key=len))


def users_file(code: CodeType) -> bytes | None:
    path = code.co_filename
    return None if _is_librarys(path) else _short_name(path)


def _top_frames() -> dict[int, FrameType]:
    """By thread. Before Python 3.11.7, a garbage collection in here can deadlock."""
    if sys.version_info >= (3, 11, 7) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def frame_in_backward() -> FrameType | None:
    """For a thread without a frame of the user's.

    PyTorch runs a GPU's backward pass on one of its own, while the program waits.
    """
    torch = sys.modules.get("torch")
    if torch is None or torch._C._current_graph_task_id() == -1:
        return None
    return _top_frames().get(threading.main_thread().ident or 0)


def frames_of(thread: int) -> list[Frame]:
    """Innermost first. For a thread with none of the user's, the main thread's."""
    tops = _top_frames()
    frames = _listed(tops.get(thread))
    if all(frame.in_library for frame in frames):
        frames = _listed(tops.get(threading.main_thread().ident or 0))
    if len(frames) > _MOST_FRAMES:
        del frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    return frames


def _listed(top: FrameType | None) -> list[Frame]:
    """Of each run of libraries' frames, the two ends say enough."""
    frames: list[Frame] = []
    while top is not None:
        code, line, top = top.f_code, top.f_lineno or 0, top.f_back
        path = code.co_filename
        if path.startswith((_OWN_FOLDER, *_GENERATED)):
            continue
        frame = Frame(
            _short_name(path), line, _encoded(code.co_name), _is_librarys(path)
        )
        if len(frames) >= 2 and all(x.in_library for x in (frame, *frames[-2:])):
            frames.pop()
        frames.append(frame)
    return frames
