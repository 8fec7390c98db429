"""A nest without its tensors, from which results get the same structure."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from muster import _containers
from muster._errors import text_of
from muster._native import Tensor
from muster._tensors import Kind, to_any, to_python

Expected: TypeAlias = Literal["number", "numbers", "anything"]


class Leaf(NamedTuple):
    kind: Kind


class Constant(NamedTuple):
    value: Any


class Placeholder(NamedTuple):
    """It takes what the root or the sender has there."""

    expects: Expected

    def kind_for(self, tensor: Tensor, otherwise: Kind) -> Kind:
        """An array comes as Python's numbers where those stood in its form."""
        if self.expects == "anything":
            return otherwise
        is_scalar = tensor.to_numpy().ndim == 0
        return to_python if is_scalar == (self.expects == "number") else otherwise


class Branch(NamedTuple):
    like: Any
    category: _containers.Category
    keys: Sequence[Any]
    forms: list[Any]
    # The positions, in the order of the call's tensors.
    order: Sequence[int]


Form: TypeAlias = Leaf | Constant | Placeholder | Branch


def name_of(key: object) -> str:
    """What a dict's key is matched by."""
    if type(key) is str and key.isascii():
        return key
    return text_of(key if isinstance(key, str) else repr(key))


def order_of(names: Sequence[str]) -> list[int]:
    """The SDK sorts a map's items by their keys."""
    return sorted(range(len(names)), key=names.__getitem__)


def fill(form: Form, results: Iterator[Any]) -> Any:
    if isinstance(form, Leaf):
        return form.kind(next(results))
    if isinstance(form, Placeholder):
        tensor = next(results).to_host()
        return form.kind_for(tensor, to_any)(tensor)
    if isinstance(form, Constant):
        return form.value
    items: list[Any] = [None] * len(form.forms)
    for place in form.order:
        items[place] = fill(form.forms[place], results)
    return _containers.remake(form.like, form.category, form.keys, items)
