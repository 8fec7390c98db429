"""How a root or a sender describes its nest to replicas that have placeholders.

A note is JSON. It names classes, but reading it imports no module and unpickles
nothing. Its nodes are:

    "numpy", "scalar", "python" or "torch"          a tensor, by its kind
    ["constant", value] and ["bytes", hex]          a leaf that is no tensor
    ["tensors", "list" or "tuple", kind]            all the call's tensors
    [category, module, class name, keys, nodes]     a container

A key is a string, or a list of the name that it matches by and a literal for it.
"""

import ast
import collections
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from muster import _containers, _tensors
from muster._forms import Branch, Constant, Form, Leaf, Placeholder, name_of, order_of
from muster._native import Tensor

_KINDS: dict[str, _tensors.Kind] = {
    "numpy": _tensors.to_numpy,
    "scalar": _tensors.to_numpy_scalar,
    "python": _tensors.to_python,
    "torch": _tensors.to_torch,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_BASES = {
    "list": list,
    "tuple": tuple,
    "named tuple": tuple,
    "dict": dict,
    "dataclass": object,
}


def write(form: Form) -> str:
    return json.dumps(_node_of(form), separators=(",", ":"))


def write_for_tensors(container: str, kind: _tensors.Kind) -> str:
    return json.dumps(["tensors", container, _NAMES[kind]])


def _node_of(form: Form) -> Any:
    assert not isinstance(form, Placeholder)
    if isinstance(form, Leaf):
        return _NAMES.get(form.kind, "numpy")
    if isinstance(form, Constant):
        is_bytes = isinstance(form.value, bytes)
        return ["bytes", form.value.hex()] if is_bytes else ["constant", form.value]
    kind = type(form.like)
    keys = []
    if form.category not in ("list", "tuple"):
        keys = [_write_key(key) for key in form.keys]
    nodes = [_node_of(each) for each in form.forms]
    return [form.category, kind.__module__, kind.__qualname__, keys, nodes]


def _write_key(key: Any) -> Any:
    """For a key such as an enum's member, the literal is a plain one that equals it."""
    if type(key) is str:
        return key
    plain = key.item() if isinstance(key, np.generic) else key
    for base in (bool, int, float, str):
        if isinstance(plain, base):
            return [name_of(key), base.__repr__(plain)]
    return [name_of(key), repr(plain)]


def read(note: str | bytes, own: Form | None, results: Sequence[Tensor]) -> Any:
    """The source's nest, in this replica's own types wherever it has given any."""
    node = json.loads(note)
    if not isinstance(node, str) and node[0] == "tensors":
        node = [node[1], "builtins", node[1], [], [node[2]] * len(results)]
    return _read(node, own, iter(results))


def _read(node: Any, own: Form | None, results: Iterator[Tensor]) -> Any:
    if isinstance(node, str):
        if isinstance(own, Leaf):
            return own.kind(next(results))
        tensor = next(results).to_host()
        kind = _KINDS["numpy" if node == "torch" and node not in sys.modules else node]
        if isinstance(own, Placeholder):
            kind = own.kind_for(tensor, kind)
        return kind(tensor)
    if node[0] == "constant":
        return node[1]
    if node[0] == "bytes":
        return bytes.fromhex(node[1])
    return _read_container(node, own if isinstance(own, Branch) else None, results)


def _read_container(node: Any, own: Branch | None, results: Iterator[Tensor]) -> Any:
    category, module, class_name, keys, nodes = node
    names = [name_of(key) if isinstance(key, str) else key[0] for key in keys]
    names = names or [str(place) for place in range(len(nodes))]
    forms = dict(zip(map(name_of, own.keys), own.forms, strict=True)) if own else {}
    items: list[Any] = [None] * len(nodes)
    is_sorted = category in ("dict", "dataclass")
    for place in order_of(names) if is_sorted else range(len(nodes)):
        items[place] = _read(nodes[place], forms.get(names[place]), results)
    if own is not None:
        by_name = dict(zip(names, items, strict=True))
        items = [by_name[name] for name in forms]
        return _containers.remake(own.like, own.category, own.keys, items)
    keys = [key if isinstance(key, str) else _key_from(key[1]) for key in keys]
    kind = _find_class(category, module, class_name, keys)
    return _containers.make(kind, category, keys, items)


def _key_from(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise TypeError(
            f"The key {text} cannot be made here. Pass a dict with the same keys in "
            "place of None."
        ) from None


def _find_class(category: str, module: str, name: str, keys: list[Any]) -> Any:
    """The class of that name if this process has it, and otherwise one like it."""
    base = _BASES[category]
    has_fields = category in ("named tuple", "dataclass")
    for kind in _classes_named(module, name, base):
        if not has_fields or list(_containers.fields_of(kind)) == keys:
            return kind
    short_name = name.rpartition(".")[2]
    if category == "named tuple":
        return collections.namedtuple(short_name, keys, rename=True)
    if category == "dataclass":
        return dataclasses.make_dataclass(short_name, keys)
    return base


def _classes_named(module: str, name: str, base: type) -> Iterator[type]:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type) and issubclass(found, base):
        yield found
    # One that a function or another class defines is no attribute of its module.
    pending = [base]
    seen: set[int] = set()
    while pending:
        kind = pending.pop()
        if kind.__qualname__ == name and kind.__module__ == module:
            yield kind
        subclasses: list[type] = type.__subclasses__(kind)
        fresh = [each for each in subclasses if id(each) not in seen]
        seen.update(map(id, fresh))
        pending += fresh
