"""What every member has alike between two steps, and its way to one that lacks it."""

import io
import itertools
import zlib
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from muster._errors import Mismatch
from muster._group import Group


class _Saved:
    """Unpickles as its content, with all tensors on the CPU."""

    def __init__(self, make: Any) -> None:
        self._make = make

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        torch.save(self._make(), file)
        return _load, (np.frombuffer(file.getbuffer(), np.uint8),)


def _load(saved: Any) -> Any:
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)


def broadcast_saved(group: Group, make: Any, root: int) -> Any:
    """Gives the others what `make` returns on the root, whose errors reach all."""
    return group.broadcast_object(_Saved(make), root)


class State:
    def __init__(
        self, model: Any, optimizers: list[Any], extras: Mapping[str, Any]
    ) -> None:
        for name, part in extras.items():
            if not (
                hasattr(part, "load_state_dict")
                or isinstance(part, torch.Tensor | torch.Generator | MutableMapping)
            ):
                raise Mismatch(
                    f"state[{name!r}] must be something that can be changed in place: "
                    "an object with state_dict and load_state_dict, a tensor, a "
                    f"generator or a dict. It is {type(part).__name__}.",
                    "INVALID_ARGUMENT",
                )
        self._model = model
        self._own_parameters = list(model.parameters())
        self._optimizers = optimizers
        self._names = sorted(extras)
        self._parts = [model, *optimizers, *(extras[name] for name in self._names)]

    def parameters(self) -> list[Any]:
        """The model's, and then any others of the optimizers'. Frozen ones count."""
        groups = (x["params"] for each in self._optimizers for x in each.param_groups)
        found = itertools.chain(self._own_parameters, *groups)
        return list({id(each): each for each in found}.values())

    def digest(self) -> int:
        """Equal for two that can load each other, and lay out their gradients alike."""
        names = [name for name, _ in self._model.named_parameters()]
        layout = [(tuple(x.shape), x.stride(), x.dtype) for x in self.parameters()]
        kinds = [type(part).__name__ for part in self._parts]
        return zlib.crc32(repr((names, layout, self._names, kinds)).encode())

    def save(self) -> tuple[Any, ...]:
        parameters = self.parameters()
        return (
            [each.requires_grad for each in parameters],
            [each.detach() for each in parameters[len(self._own_parameters) :]],
            [_content_of(part) for part in self._parts],
        )

    def load(self, saved: tuple[Any, ...]) -> None:
        are_trained, others, contents = saved
        parameters = self.parameters()
        for parameter, is_trained in zip(parameters, are_trained, strict=True):
            parameter.requires_grad_(is_trained)
        for own, theirs in zip(
            parameters[len(self._own_parameters) :], others, strict=True
        ):
            own.detach().copy_(theirs)
        for part, content in zip(self._parts, contents, strict=True):
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(content)
            elif isinstance(part, torch.Generator):
                part.set_state(content)
            elif isinstance(part, torch.Tensor):
                part.detach().copy_(content)
            else:
                part.clear()
                part.update(content)


def _content_of(part: Any) -> Any:
    if hasattr(part, "load_state_dict"):
        return part.state_dict()
    return part.get_state() if isinstance(part, torch.Generator) else part


class Buffers:
    """Those of a model's state, such as BatchNorm's, which a forward pass changes."""

    def __init__(self, model: Any) -> None:
        self._modules = [module for module in model.modules() if module._buffers]
        self._slots: list[tuple[Any, str, Any]] = []
        self._saved: list[tuple[list[Any], Any]] = []

    def save(self) -> None:
        self._slots = self._find()
        self._saved = _flattened(self._slots)

    def restore(self) -> None:
        for module, name, tensor in self._slots:
            module._buffers[name] = tensor  # It may have been replaced.
        for tensors, flat in self._saved:
            _fill(tensors, flat)

    def broadcast(self, group: Group) -> None:
        """Rank 0's, whose share is empty only if all are."""
        if not (kinds := _flattened(self._find()) if group.size > 1 else []):
            return
        flats = tuple(flat.cpu() for _, flat in kinds)
        group.broadcast(flats, out=flats, name="buffers")
        for (tensors, own), flat in zip(kinds, flats, strict=True):
            if group.rank != 0:
                _fill(tensors, flat.to(own.device))

    def _find(self) -> list[tuple[Any, str, Any]]:
        return [
            (module, name, tensor)
            for module in self._modules
            for name, tensor in module._buffers.items()
            if tensor is not None and name not in module._non_persistent_buffers_set
        ]


def _flattened(slots: list[tuple[Any, str, Any]]) -> list[tuple[list[Any], Any]]:
    """The tensors of each device and dtype, and a copy of them in one."""
    kinds: dict[object, list[Any]] = {}
    for _, _, tensor in slots:
        if not tensor.is_sparse:
            kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return [(x, _flatten_dense_tensors(x).detach().clone()) for x in kinds.values()]


def _fill(tensors: list[Any], flat: Any) -> None:
    with torch.no_grad():
        torch._foreach_copy_(tensors, _unflatten_dense_tensors(flat, tensors))
