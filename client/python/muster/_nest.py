"""Nests of tensors as the SDK's trees, and results in the same structure."""

import dataclasses
import functools
import hashlib
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from muster import _containers, _forms, _notes, _numbers, _sparse, _tensors, _uses
from muster._errors import text_of
from muster._forms import Branch, Constant, Form, Leaf, Placeholder
from muster._native import Details, Tensor, Tensors, from_plain_numpy
from muster._uses import Use

# Makes the SDK's results into a nest like the one that was flattened.
Rebuild: TypeAlias = Callable[[Any], Any]
_Options: TypeAlias = Mapping[str, object]

_CONSTANTS = (type(None), str, bytes)
_PYTHON_VALUES = (*_CONSTANTS, *_numbers.NUMBERS)
# The values of muster.v1.FlexibleInput.Kind.
_NUMBERS, _EMPTY, _PLACEHOLDER = range(3)
_NO_TENSOR = from_plain_numpy(np.empty(0, np.float32))
_MOST_SHOWN = 200
_MOST_DIMENSIONS = 32


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Stands for an input that could not be had."""

    reason: str


def flatten(
    x: Any, use: Use, options: _Options, out: Any = None
) -> tuple[Any, Rebuild]:
    """What is wrong with `x` becomes a tensor that fails its call everywhere."""
    tree, items, kind = from_plain_numpy(x), _tensors.numpy_items, _tensors.to_numpy
    if type(tree) is Tensor:
        return tree, kind
    if tree is None:
        tree = _tensors.from_plain_torch(x)
        items, kind = _tensors.torch_items, _tensors.to_torch
    if tree is None:
        if _tensors.is_torch_tensor(x) and not use.gives:
            try:
                return _tensors.from_array(x)
            except Exception:
                pass  # It is sparse, or the walk will say what is wrong.
        return Flattener(x, use, options, out).for_call()
    make: type = type(x)
    if use.gives or use.joins:
        details = _details_of_list(make.__name__, kind, use.gives)
        return (tree, details), lambda results: make(items(results))
    return tree, lambda results: make(items(results))


@functools.cache
def _details_of_list(container: str, kind: _tensors.Kind, gives: bool) -> Details:
    note = _notes.write_for_tensors(container, kind) if gives else ""
    return Details("", [], [], [], note, True)


def flatten_out(out: Any, x: Any, use: Use, options: _Options) -> Any:
    """The tree of outputs that are not the input `x` itself."""
    plain = from_plain_numpy(out) or _tensors.from_plain_torch(out)
    if plain is not None:
        return plain
    flat = Flattener(out, use, options, out)
    if flat.labels and Flattener(x, use, options, out).labels not in ([], flat.labels):
        return Tensor.refusing("out has another structure than the input")
    return flat.for_call()[0]


def flatten_tensor(x: Any) -> tuple[Tensor, _tensors.Kind]:
    """For where only one dense tensor will do."""
    flat = Flattener(x, _uses.VARIABLE, {})
    if isinstance(flat.tree, Tensor) and isinstance(flat.form, Leaf):
        return flat.tree, flat.form.kind
    refusal = Tensor.refusing(f"a {type(x).__name__} is not one dense tensor")
    return refusal, _tensors.to_any


def mark_written(out: Any, tree: Any) -> None:
    """Lets autograd refuse a backward pass that needs what `out` held before."""
    torch = sys.modules.get("torch")
    if torch is None or type(out) is np.ndarray:
        return
    if type(tree[0] if type(tree) is tuple else tree) is Tensors:
        if isinstance(out[0], torch.Tensor):  # All are of one kind.
            torch.autograd.graph.increment_version(out)
        return
    pending, seen = [out], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            torch.autograd.graph.increment_version(item)
        elif id(item) not in seen and (parts := _containers.take_apart(item)):
            seen.add(id(item))
            pending += parts.items


class Flattener:
    """One walk over a nest, in the order of the call's tensors. It never raises."""

    def __init__(self, x: Any, use: Use, options: _Options, out: Any = None) -> None:
        self._use = use
        self._options = options
        self._has_out = out is not None
        self._is_out = self._has_out and out is x
        self._path = "x"
        self._paths: list[str] = []
        self._constant_paths: list[str] = []
        self._flexible: list[tuple[int, int, int, int]] = []
        self._is_open = use.takes and out is None
        # What replicas must agree on that the SDK's tree does not show.
        self.labels: list[str] = []
        self.leaves: list[Any] = []
        self.form: Form
        try:
            self.tree, self.form = self._walk(x, "x")
            self._note = self._write_note()
        except Exception as error:
            place = "" if self._path == "x" else f"{self._path[:_MOST_SHOWN]}: "
            self.tree = Tensor.refusing(text_of(place) + text_of(error))
            self.form, self.leaves = Leaf(_tensors.to_any), [self.tree]
            self.labels, self._flexible, self._note = [], [], ""

    def for_call(self) -> tuple[Any, Rebuild]:
        form = self.form
        is_alone = not isinstance(form, (Branch, Constant))
        tree = [] if self.tree is None else self.tree
        if not is_alone or self._flexible or self._note:
            details = Details(
                "where " + ", ".join(self.labels) if self.labels else "",
                [] if is_alone else self._paths,
                self._constant_paths if self._use.gives else [],
                self._flexible,
                self._note,
                False,
            )
            tree = tree, details
        if self._use.takes and self._flexible:
            return tree, functools.partial(_take, form, len(self._paths))
        if isinstance(form, Leaf) and type(self.tree) is Tensor:
            return tree, form.kind
        return tree, lambda results: _forms.fill(form, iter(results))

    def _write_note(self) -> str:
        """A tensor that is sent alone has none, and so comes as a NumPy array."""
        if not self._use.gives or (
            self._use is _uses.SEND and self.form == Leaf(_tensors.to_torch)
        ):
            return ""
        return _notes.write(self.form)

    def _walk(self, x: Any, path: str) -> tuple[Any, Form]:
        """The tree is None for a constant."""
        self._path = path
        if type(x) is np.ndarray or isinstance(x, np.number | np.bool_):
            return self._add(*_tensors.from_array(x))
        if _tensors.is_torch_tensor(x):
            if x.is_sparse:
                return self._add_sparse(_sparse.from_coo(x))
            return self._add(*_tensors.from_array(x))
        if isinstance(x, _PYTHON_VALUES):
            return self._add_value(x)
        if isinstance(x, _sparse.IndexedSlices):
            return self._add_sparse(_sparse.from_slices(x))
        if isinstance(x, _tensors.Operand):
            if self._is_out:
                raise TypeError("out cannot be a Variable; assign the result to it")
            return self._walk(x.read(), path)
        if isinstance(x, Refusal):
            raise ValueError(x.reason)
        if isinstance(x, list) and (whole := self._add_list(x)) is not None:
            return whole
        parts = _containers.take_apart(x)
        if parts is None:
            return self._add(*_tensors.from_array(x))
        if not parts.keys:
            if self._is_open:
                return self._add_placeholder("anything")
            self._constant_paths.append(path)
        if parts.category in ("dict", "dataclass"):
            return self._walk_map(x, parts, path)
        return self._walk_sequence(x, parts, path)

    def _walk_sequence(
        self, x: Any, parts: _containers.Parts, path: str
    ) -> tuple[Any, Form]:
        is_named = parts.category == "named tuple"
        if is_named:
            self.labels.append(f"{path} has the fields ({', '.join(parts.keys)})")
        trees, forms = [], []
        for key, item in zip(parts.keys, parts.items, strict=True):
            tree, form = self._walk(
                item, f"{path}.{key}" if is_named else f"{path}[{key}]"
            )
            forms.append(form)
            if tree is not None:
                trees.append(tree)
        return trees, Branch(x, parts.category, parts.keys, forms, range(len(forms)))

    def _walk_map(
        self, x: Any, parts: _containers.Parts, path: str
    ) -> tuple[Any, Form]:
        names = [_forms.name_of(key) for key in parts.keys]
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise ValueError(f"two keys of a dict are both written {twice}")
        order = _forms.order_of(names)
        trees = {}
        forms: list[Any] = [None] * len(names)
        for place in order:
            name = names[place]
            if parts.category == "dataclass":
                inner = f"{path}.{name}"
            elif isinstance(parts.keys[place], str):
                inner = f"{path}[{name!r}]"
            else:
                inner = f"{path}[{name}]"
            tree, forms[place] = self._walk(parts.items[place], inner)
            if tree is not None:
                trees[name] = tree
        return trees, Branch(x, parts.category, parts.keys, forms, order)

    def _add(self, tensor: Any, kind: _tensors.Kind) -> tuple[Any, Form]:
        self._paths.append(self._path)
        self.leaves.append(tensor)
        return tensor, Leaf(kind)

    def _add_sparse(self, sparse: _sparse.Sparse) -> tuple[Any, Form]:
        tree, kind = sparse
        self.leaves.append(tree)
        return tree, Leaf(kind)

    def _add_placeholder(self, expects: _forms.Expected) -> tuple[Any, Form]:
        self._flexible.append((len(self._paths), _PLACEHOLDER, 0, 0))
        self._add(_NO_TENSOR, _tensors.to_any)
        return _NO_TENSOR, Placeholder(expects)

    def _add_value(self, x: Any) -> tuple[Any, Form]:
        is_number = not isinstance(x, _CONSTANTS)
        if self._is_open:
            return self._add_placeholder("number" if is_number else "anything")
        if is_number:
            try:
                return self._add_numbers(_numbers.from_number(x, self._op()))
            except OverflowError:
                if not self._use.moves:
                    raise
        elif self._path == "x" and not self._use.allows_constant:
            raise TypeError(
                f"a {type(x).__name__} is no tensor, number or nest of them"
            )
        self.labels.append(f"{self._path} is {_label_of(x)}")
        self._constant_paths.append(self._path)
        return None, Constant(x)

    def _add_list(self, x: list[Any]) -> tuple[Any, Form] | None:
        """None unless the list counts as one leaf."""
        survey = _numbers.survey(x)
        is_numeric = survey.has_only_numbers()
        if not is_numeric and not survey.types <= set(_PYTHON_VALUES):
            return None
        if self._is_open:
            is_tensor = is_numeric and survey.types
            return self._add_placeholder("numbers" if is_tensor else "anything")
        if not x:
            return self._add_empty() if self._use.joins else None
        if self._use.has_rows:
            return self._add_rows(x, survey)
        is_mixed = len(survey.types) > 1
        if not (is_numeric and survey.types and survey.shape) or (
            is_mixed and self._use.moves
        ):
            return None
        try:
            numbers = _numbers.from_rectangle(x, survey.types, self._op())
        except OverflowError:
            if is_mixed:
                return None
            raise
        retype = _numbers.retyper(x, self._op()) if is_mixed else None
        return self._add_numbers(numbers, x, retype)

    def _add_rows(self, x: list[Any], survey: _numbers.Survey) -> tuple[Any, Form]:
        if not survey.has_only_numbers():
            raise TypeError(
                "a list with strings or None in it cannot be joined or cut; encode "
                "them as numbers, or pass a tuple to keep them as they are"
            )
        if survey.shape is None:
            raise ValueError(
                "the list's rows differ in length; pad them, or pass a tuple of "
                "lists to have each treated as a tensor"
            )
        numbers = _numbers.from_rectangle(x, survey.types, self._op())
        if self._use.reduces_rows:
            numbers = _numbers.along_axis(numbers, self._op(), self._options["axis"])
        return self._add_numbers(numbers, x)

    def _add_empty(self) -> tuple[Any, Form]:
        axis: Any = self._options.get("axis")
        axis = operator.index(axis) if hasattr(axis, "__index__") else 0
        dimensions = min(max(axis + 1, -axis), _MOST_DIMENSIONS)
        self._make_flexible(_EMPTY, 0, 0)
        tensor, _ = _tensors.from_array(np.empty((0,) * dimensions))
        return self._add(tensor, _tensors.to_python)

    def _add_numbers(
        self,
        numbers: _numbers.Numbers,
        like: list[Any] | None = None,
        retype: Callable[[Any], Any] | None = None,
    ) -> tuple[Any, Form]:
        self._make_flexible(_NUMBERS, numbers.least, numbers.most)
        dtype = _tensors.code_of(numbers.array.dtype)
        tensor = Tensor.from_numpy(numbers.array, dtype, False)
        if retype is None and (like is None or type(like) is list or self._use.gives):
            return self._add(tensor, _tensors.to_python)

        def to_list(result: Tensor) -> Any:
            items = _tensors.to_python(result)
            if not isinstance(items, list):
                return items
            items = retype(items) if retype else items
            return _containers.remake(like, "list", (), items)

        return self._add(tensor, to_list)

    def _make_flexible(self, kind: int, least: int, most: int) -> None:
        """A sum along an axis checks its output before it hears of the others."""
        use = self._use
        if use.gives or use.takes or (use.reduces_rows and self._has_out):
            return
        self._flexible.append((len(self._paths), kind, _bits(least), _bits(most)))

    def _op(self) -> str:
        op = self._options.get("op", "")
        return op.lower() if isinstance(op, str) else "sum"


def _bits(integer: int) -> int:
    """The int64 that has the same bits."""
    return integer - (1 << 64) if integer >= 1 << 63 else integer


def _label_of(constant: Any) -> str:
    if constant is None:
        return "None (which is no tensor)"
    text = str.__repr__(constant) if isinstance(constant, str) else repr(constant)
    if len(text) <= _MOST_SHOWN:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{text[: _MOST_SHOWN // 2]}... (SHA-256 {digest})"


def _take(form: Form, inputs: int, answer: tuple[list[Tensor], bytes]) -> Any:
    """The result of a replica that has placeholders."""
    results, note = answer
    if note:
        return _notes.read(note, form, results)
    if len(results) == inputs:
        return _forms.fill(form, iter(results))
    return [_tensors.to_any(result) for result in results]
