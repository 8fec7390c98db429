"""Translates torch.distributed's calls into muster's. Nothing here starts one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from muster import _native
from muster._collectives import Collectives
from muster._group import Group
from muster._nest import Refusal
from muster._tensors import from_array
from muster.torch._arguments import (
    OPS,
    Tensors,
    check_count,
    check_equal_parts,
    check_parts,
    check_shape,
    kind_of,
    splits_of,
    title_of,
)
from muster.torch._backward import is_in_backward
from muster.torch._checks import check_finite


class Plan(NamedTuple):
    """One call of muster's, and what remains to be done with its result."""

    # Takes the keywords `timeout` and `async_op`.
    start: Callable[..., Any]
    finish: Callable[[Any], object] | None = None
    # Whether the plan itself reads or writes the caller's tensors, which the SDK
    # then cannot keep in order with other calls.
    copies: bool = False

    def copying(self) -> "Plan":
        return self._replace(copies=True)

    def filling(self, outputs: Tensors, sources: Callable[[Any], Any]) -> "Plan":
        """Ends by copying `sources(result)` into `outputs`."""
        _native.check_outputs([from_array(output)[0] for output in outputs])

        def finish(result: Any) -> None:
            if self.finish is not None:
                self.finish(result)
            # Through `data`, which may be written on any thread and in any mode.
            for output, source in zip(outputs, sources(result), strict=True):
                output.data.copy_(source.reshape(output.shape))

        return Plan(self.start, finish, copies=True)


def through_copies(make: Callable[..., Plan], views: Tensors, *args: Any) -> Plan:
    """`make(*args)`, where tensors are conjugated or negated. `views` are outputs."""
    copies = {id(view): view.detach().resolve_conj().resolve_neg() for view in views}
    plan = make(*tree_map(lambda arg: copies.get(id(arg), arg), args))

    def finish(result: Any) -> None:
        if plan.finish is not None:
            plan.finish(result)
        for view in views:
            view.data.copy_(copies[id(view)])

    return Plan(plan.start, finish, copies=True)


class Planner:
    """Its methods raise if this rank's own arguments do not fit together."""

    def __init__(self, group: Group) -> None:
        self._checks_finite = _native.checks_finite()
        self._rank = group.rank
        self._size = group.size
        # torch.distributed writes to tensors without telling autograd.
        self._calls = Collectives(group._group, tells_autograd=False)
        self.barrier = self._calls.barrier

    def refusal(self, reason: str) -> Plan:
        """Takes the turn of a call that this rank cannot make."""
        return Plan(partial(self._calls.broadcast, Refusal(reason)))

    def send(self, tensors: Tensors, to: int, tag: int) -> Plan:
        return Plan(partial(self._calls.send, tensors, to, tag))

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Plan:
        return Plan(partial(self._calls.recv, source, tag, tensors, return_source=True))

    def broadcast(self, tensors: Tensors, root: int) -> Plan:
        return Plan(partial(self._calls.broadcast, tensors, root, tensors))

    def all_reduce(self, tensors: Tensors, op: Any) -> Plan:
        if not any(tensor.is_sparse for tensor in tensors):
            return self._reduction(self._calls.all_reduce, tensors, op, tensors)

        def finish(sums: Tensors) -> None:
            for tensor, total in zip(tensors, sums, strict=True):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(total)

        plan = self._reduction(self._calls.all_reduce, tensors, op, None)
        return Plan(plan.start, finish, copies=True)

    def reduce(self, tensors: Tensors, op: Any, root: int) -> Plan:
        outputs = tensors if root == self._rank else None
        return self._reduction(
            partial(self._calls.reduce, root=root), tensors, op, outputs
        )

    def reduce_scatter(self, output: Any, parts: Tensors, op: Any) -> Plan:
        check_parts(parts, output, self._size)
        check_shape("the output", output, parts[self._rank])
        call = partial(
            self._calls.reduce_scatter, splits=[part.numel() for part in parts]
        )
        share = output.new_empty(output.numel())
        plan = self._reduction(call, [_joined(parts)], op, [share], title_of(parts))
        return plan.filling([output], lambda _: [share])

    def reduce_scatter_stacked(
        self, outputs: Tensors, wholes: Tensors, op: Any
    ) -> Plan:
        stacks = []
        for output, whole in zip(outputs, wholes, strict=True):
            check_parts([whole], output, 1)
            check_count("the input", whole, output.numel() * self._size)
            stacks.append(whole.reshape(self._size, *output.shape))
        rows = [output.unsqueeze(0) for output in outputs]
        plan = self._reduction(self._calls.reduce_scatter, stacks, op, rows)
        return plan if all(each.is_contiguous() for each in wholes) else plan.copying()

    def _reduction(
        self,
        call: Callable[..., Any],
        terms: Tensors,
        op: Any,
        outputs: Tensors | None,
        name: str = "",
    ) -> Plan:
        # The SDK checks too, but cannot name a parameter.
        if self._checks_finite and is_in_backward():
            check_finite(terms)
        kind = kind_of(op)
        if kind == "AVG" and any(map(_is_integral, terms)):
            return self._integer_mean(call, terms, outputs, name)
        scales = kind == "PREMUL_SUM"
        if scales:
            terms = [term.detach() * op.factor for term in terms]
        start = partial(call, terms, op=OPS[kind], out=outputs, name=name or None)
        return Plan(start, copies=scales)

    def _integer_mean(
        self,
        call: Callable[..., Any],
        terms: Tensors,
        outputs: Tensors | None,
        name: str,
    ) -> Plan:
        """It is rounded toward zero, as NCCL's is. muster's own would be a float."""
        dtype = terms[0].dtype
        check_parts(terms, terms[0], len(terms))
        if dtype in (torch.bool, torch.uint64) or terms[0].is_sparse:
            raise TypeError(f"there is no average of {dtype} in {terms[0].layout}")
        # The name lets the roll call compare the dtype and the op that were asked.
        title = f"an average of {dtype} {name}".strip()
        plan = Plan(partial(call, [_halves(term) for term in terms], name=title))
        if outputs is None:
            return plan.copying()
        return plan.filling(
            outputs, lambda sums: [_quotient(each, self._size) for each in sums]
        )

    def all_gather(self, parts: Tensors, own: Any) -> Plan:
        check_parts(parts, own, self._size)
        check_shape("the input", own, parts[self._rank])
        if all(part.shape == parts[0].shape for part in parts):
            plan = Plan(partial(self._calls.all_gather, own.unsqueeze(0)))
            return plan.filling(parts, lambda whole: whole)
        flat, counts = own.reshape(-1), [part.numel() for part in parts]
        plan = Plan(partial(self._calls.all_gather, flat, name=title_of(parts)))
        return plan.filling(parts, lambda whole: whole.split(counts))

    def all_gather_several(self, outputs: list[Tensors], inputs: Tensors) -> Plan:
        """`outputs` has a list for each rank."""
        columns = [list(column) for column in zip(*outputs, strict=True)]
        for column, own in zip(columns, inputs, strict=True):
            check_equal_parts(column, own, self._size)
        rows = [own.unsqueeze(0) for own in inputs]
        return Plan(partial(self._calls.all_gather, rows)).filling(
            [part for column in columns for part in column],
            lambda wholes: [part for whole in wholes for part in whole],
        )

    def gather(self, parts: Tensors, own: Any, root: int) -> Plan:
        plan = Plan(partial(self._calls.gather, own.unsqueeze(0), root))
        if root != self._rank:
            return plan
        check_equal_parts(parts, own, self._size)
        return plan.filling(parts, lambda whole: whole)

    def gather_stacked(
        self, wholes: Tensors, inputs: Tensors, root: int | None
    ) -> Plan:
        """Without a root, it gathers for all."""
        rows = [own.unsqueeze(0) for own in inputs]
        if root is None:
            start = partial(self._calls.all_gather, rows)
        else:
            start = partial(self._calls.gather, rows, root)
        if root not in (None, self._rank):
            return Plan(start)
        for whole, own in zip(wholes, inputs, strict=True):
            check_parts([whole], own, 1)
            check_count("the output", whole, own.numel() * self._size)
        if not all(whole.is_contiguous() for whole in wholes):
            return Plan(start).filling(wholes, lambda gathered: gathered)
        stacks = [
            whole.view(self._size, *own.shape)
            for whole, own in zip(wholes, inputs, strict=True)
        ]
        return Plan(partial(start, out=stacks))

    def scatter(self, output: Any, parts: Tensors, root: int) -> Plan:
        whole = None
        if root == self._rank:
            check_parts(parts, output, self._size)
            whole = torch.stack([part.detach() for part in parts])
        start = partial(self._calls.scatter, whole, root, out=output.unsqueeze(0))
        return Plan(start, copies=whole is not None)

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Plan:
        check_parts(inputs, inputs[0], self._size)
        check_parts(outputs, inputs[0], self._size)
        check_shape("its own output", outputs[self._rank], inputs[self._rank])
        counts = [part.numel() for part in outputs]
        whole = outputs[0].new_empty(sum(counts))
        plan = self.all_to_all_stacked(
            whole, _joined(inputs), counts, [part.numel() for part in inputs]
        )
        return plan.filling(outputs, lambda _: whole.split(counts))

    def all_to_all_stacked(
        self, output: Any, whole: Any, output_splits: list[int], input_splits: list[int]
    ) -> Plan:
        splits_of(whole, input_splits, self._size)
        expected = splits_of(output, output_splits, self._size)
        call = partial(self._calls.all_to_all, receive_splits=expected)
        return Plan(partial(call, whole, 0, input_splits, output))


def _joined(parts: Sequence[Any]) -> Any:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def _is_integral(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _halves(integers: Any) -> Any:
    """The high and the low 32 bits, on a new last axis. Their sums cannot wrap."""
    wide = integers.long()
    return torch.stack([wide >> 32, wide & 0xFFFFFFFF], -1)


def _quotient(halves: Any, divisor: int) -> Any:
    """Long division of what those sums stand for, rounded toward zero."""
    high, low = halves.unbind(-1)
    rest = (high % divisor << 32) + low
    floor = (high // divisor << 32) + rest // divisor
    return floor + ((floor < 0) & (rest % divisor != 0))
