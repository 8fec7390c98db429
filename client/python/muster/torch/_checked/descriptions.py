"""Says what the roll call is to compare of each of torch.distributed's calls.

The methods have the names and the arguments of PyTorch's Backend. They raise if this
rank's own arguments do not fit together, and touch no tensor's memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from muster._native import DTYPES
from muster.torch._arguments import (
    OPS,
    Tensors,
    check_count,
    check_equal_parts,
    check_one,
    check_parts,
    check_shape,
    kind_of,
    splits_of,
    title_of,
)

Spec: TypeAlias = tuple[int, Sequence[int]]

# By method, as muster.v1.Collective has them.
COLLECTIVES = {
    method: collective
    for collective, methods in {
        "ALL_REDUCE": "allreduce allreduce_coalesced",
        "REDUCE": "reduce",
        "BROADCAST": "broadcast",
        "ALL_GATHER": "allgather all_gather_single all_gather_single_coalesced",
        "GATHER": "gather gather_single",
        "SCATTER": "scatter",
        "REDUCE_SCATTER": "reduce_scatter reduce_scatter_single "
        "reduce_scatter_single_coalesced",
        "ALL_TO_ALL": "alltoall all_to_all_single",
        "SEND": "send",
        "RECV": "recv recv_anysource",
    }.items()
    for method in methods.split()
}

_CODES = {
    getattr(torch, name): code for name, code in DTYPES.items() if hasattr(torch, name)
}


class Description(NamedTuple):
    inputs: list[Spec]
    # Other fields of muster.v1.Descriptor, by name.
    fields: dict[str, Any]
    # The tensors that this rank's call writes.
    written: Tensors


def partner_of(method: str, args: tuple[Any, ...]) -> dict[str, Any]:
    """The fields by which a send and a receive find each other."""
    return {"root": -1 if method == "recv_anysource" else args[1], "tag": args[-1]}


def _describe(
    tensors: Tensors, shapes: Sequence[Sequence[int]], written: Tensors, **fields: Any
) -> Description:
    """A dtype that muster lacks goes as bytes, and is compared by its name."""
    if others := [str(x.dtype) for x in tensors if x.dtype not in _CODES]:
        fields["structure"] = " ".join([fields.get("structure", ""), *others]).strip()
    return Description(_specs(tensors, shapes), fields, written)


def _specs(tensors: Tensors, shapes: Sequence[Sequence[int]]) -> list[Spec]:
    return [
        (_CODES.get(tensor.dtype, DTYPES["uint8"]), shape)
        for tensor, shape in zip(tensors, shapes, strict=True)
    ]


def _shapes(tensors: Tensors) -> list[Sequence[int]]:
    return [tensor.shape for tensor in tensors]


def _gathered(inputs: Tensors, written: Tensors, **fields: Any) -> Description:
    shapes = [own.shape or (1,) for own in inputs]
    return _describe(inputs, shapes, written, strict=True, **fields)


def _op_of(opts: Any) -> str:
    return OPS[kind_of(opts.reduceOp)]


class Describer:
    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size

    def allreduce(self, tensors: Tensors, opts: Any) -> Description:
        return self.allreduce_coalesced([check_one(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Description:
        return _describe(tensors, _shapes(tensors), tensors, op=_op_of(opts))

    def reduce(self, tensors: Tensors, opts: Any) -> Description:
        shapes, root = [check_one(tensors).shape], opts.rootRank
        written = tensors if root == self._rank else []
        return _describe(tensors, shapes, written, op=_op_of(opts), root=root)

    def broadcast(self, tensors: Tensors, opts: Any) -> Description:
        shapes, root = [check_one(tensors).shape], opts.rootRank
        return _describe(tensors, shapes, tensors * (root != self._rank), root=root)

    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, _opts: Any
    ) -> Description:
        own, parts = check_one(inputs), check_one(outputs)
        check_parts(parts, own, self._size)
        check_shape("the input", own, parts[self._rank])
        if all(part.shape == parts[0].shape for part in parts):
            return _gathered(inputs, parts)
        return _describe(inputs, [[own.numel()]], parts, structure=title_of(parts))

    def all_gather_single(self, whole: Any, own: Any, opts: Any) -> Description:
        return self.all_gather_single_coalesced([whole], [own], opts)

    def all_gather_single_coalesced(
        self, wholes: Tensors, inputs: Tensors, _opts: Any
    ) -> Description:
        self._check_wholes("the output", wholes, inputs)
        return _gathered(inputs, wholes)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Description:
        own, parts = check_one(inputs), []
        if opts.rootRank == self._rank:
            parts = check_one(outputs)
            check_equal_parts(parts, own, self._size)
        return _gathered(inputs, parts, root=opts.rootRank)

    def gather_single(self, whole: Any, own: Any, opts: Any) -> Description:
        wholes = []
        if opts.rootRank == self._rank:
            wholes = [whole]
            self._check_wholes("the output", wholes, [own])
        return _gathered([own], wholes, root=opts.rootRank)

    def scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any
    ) -> Description:
        own = check_one(outputs)
        if opts.rootRank == self._rank:
            check_equal_parts(check_one(inputs), own, self._size)
        rows = _specs(outputs, [(1, *own.shape)])
        shapes = [(self._size, *own.shape)]
        return _describe(outputs, shapes, outputs, root=opts.rootRank, outputs=rows)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any
    ) -> Description:
        own, parts = check_one(outputs), check_one(inputs)
        check_parts(parts, own, self._size)
        check_shape("the output", own, parts[self._rank])
        counts = [part.numel() for part in parts]
        fields = {"op": _op_of(opts), "splits": counts, "structure": title_of(parts)}
        return _describe(outputs, [[sum(counts)]], outputs, **fields)

    def reduce_scatter_single(self, own: Any, whole: Any, opts: Any) -> Description:
        return self.reduce_scatter_single_coalesced([own], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, wholes: Tensors, opts: Any
    ) -> Description:
        self._check_wholes("the input", wholes, outputs)
        shapes = [(self._size, *own.shape) for own in outputs]
        return _describe(outputs, shapes, outputs, op=_op_of(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, _opts: Any) -> Description:
        check_parts(inputs, inputs[0], self._size)
        check_parts(outputs, inputs[0], self._size)
        check_shape("its own output", outputs[self._rank], inputs[self._rank])
        sent = [part.numel() for part in inputs]
        expected = [part.numel() for part in outputs]
        return _describe(
            inputs[:1], [[sum(sent)]], outputs, splits=sent, receive_splits=expected
        )

    def all_to_all_single(
        self,
        output: Any,
        whole: Any,
        output_splits: list[int],
        input_splits: list[int],
        _opts: Any,
    ) -> Description:
        check_parts([output], whole, 1)
        return _describe(
            [whole],
            [whole.shape],
            [output],
            splits=splits_of(whole, input_splits, self._size),
            receive_splits=splits_of(output, output_splits, self._size),
            outputs=_specs([output], [output.shape]),
        )

    def send(self, tensors: Tensors, _to: int, _tag: int) -> Description:
        return _describe(tensors, [check_one(tensors).shape], [])

    def recv(self, tensors: Tensors, *_source_and_tag: int) -> Description:
        shapes = [check_one(tensors).shape]
        return _describe(tensors, shapes, tensors, outputs=_specs(tensors, shapes))

    recv_anysource = recv

    def _check_wholes(self, what: str, wholes: Tensors, parts: Tensors) -> None:
        for whole, part in zip(wholes, parts, strict=True):
            check_parts([whole], part, 1)
            check_count(what, whole, part.numel() * self._size)
