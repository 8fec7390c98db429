"""Takes lists, tuples, dicts and dataclasses apart, and makes others of their type."""

import collections
import contextlib
import copy
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Category: TypeAlias = Literal["list", "tuple", "named tuple", "dict", "dataclass"]


class Parts(NamedTuple):
    category: Category
    # Positions, keys or the names of fields.
    keys: Sequence[Any]
    items: Sequence[Any]


def fields_of(kind: type) -> Sequence[str]:
    """Of a named tuple, written in Python or in C, or of a dataclass."""
    if issubclass(kind, tuple):
        name = "__match_args__" if hasattr(kind, "n_sequence_fields") else "_fields"
        return getattr(kind, name, ())
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return ()


def take_apart(x: Any) -> Parts | None:
    kind = type(x)
    if isinstance(x, list):
        return Parts("list", range(len(x)), x)
    if isinstance(x, tuple):
        fields = fields_of(kind)
        if fields and len(fields) == len(x):
            return Parts("named tuple", fields, x)
        return Parts("tuple", range(len(x)), x)
    if kind is dict or isinstance(x, Mapping):
        return Parts("dict", list(x), list(x.values()))
    if hasattr(kind, "__dlpack__") or hasattr(kind, "__array__"):
        return None
    if dataclasses.is_dataclass(kind):
        names = [name for name in fields_of(kind) if hasattr(x, name)]
        return Parts("dataclass", names, [getattr(x, name) for name in names])
    return None


def remake(like: Any, category: Category, keys: Sequence[Any], items: list[Any]) -> Any:
    """A container of the type of `like`, and with its attributes."""
    kind = type(like)
    if kind is not dict and isinstance(like, (dict, collections.UserDict)):
        with contextlib.suppress(Exception):  # It may be immutable.
            return _refill(like, dict(zip(keys, items, strict=True)))
    return make(kind, category, keys, items)


def make(kind: Any, category: Category, keys: Sequence[Any], items: list[Any]) -> Any:
    if kind is list:
        return items
    if category == "dict":
        return _make_mapping(kind, dict(zip(keys, items, strict=True)))
    if category == "dataclass":
        return _make_dataclass(kind, dict(zip(keys, items, strict=True)))
    return _make_sequence(kind, items)


def _refill(like: Any, entries: dict[Any, Any]) -> Any:
    made = copy.copy(like)
    for key in [key for key in made if key not in entries]:
        del made[key]
    for key, item in entries.items():
        made[key] = item
    # Some classes show their items as attributes too.
    attributes = getattr(like, "__dict__", {})
    if attributes is like:
        object.__setattr__(made, "__dict__", made)
    else:
        for key in attributes.keys() & entries.keys():
            if attributes[key] is like[key]:
                vars(made)[key] = made[key]
    return made


def _make_mapping(kind: Any, entries: dict[Any, Any]) -> Any:
    if kind is dict:
        return entries
    with contextlib.suppress(Exception):  # Its constructor may take other things.
        made = kind(entries)
        if made.keys() == entries.keys():
            return made
    if not issubclass(kind, dict):
        return entries
    base = (
        collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    )
    made = base.__new__(kind)
    for key, item in entries.items():
        base.__setitem__(made, key, item)
    return made


def _make_sequence(kind: Any, items: list[Any]) -> Any:
    if not hasattr(kind, "_make"):
        with contextlib.suppress(TypeError):  # Its constructor may take other things.
            made = kind(items)
            if len(made) == len(items) and all(map(operator.is_, made, items)):
                return made
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    made = list.__new__(kind)
    list.extend(made, items)
    return made


def _make_dataclass(kind: Any, values: dict[str, Any]) -> Any:
    """The constructor runs so that it sets what it derives from the fields."""
    taken = [field.name for field in dataclasses.fields(kind) if field.init]
    try:
        made = kind(**{name: values[name] for name in taken if name in values})
    except Exception:  # It may need more than the fields, or dislike their sums.
        made = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(made, name, value)
    return made
