"""Lets conjugated and negated views reach the backend as they are.

PyTorch's dispatcher would pass it copies, since the schemas of c10d's operators do
not say that they write. The result would go to the copy, and be lost without a word.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from muster.torch._compiler import never_compiled
from muster.torch._membership import membership_of

_RESOLVERS = {
    "Conjugate": torch.Tensor.resolve_conj,
    "Negative": torch.Tensor.resolve_neg,
}
# The kernels stay registered for as long as this lives.
_library = torch.library.Library("c10d", "IMPL")


@never_compiled
def _kernel(operator: Any, key: str, keys: Any, *args: Any, **keywords: Any) -> Any:
    names = [argument.name for argument in operator._schema.arguments]
    group = dist.ProcessGroup.unbox(args[names.index("process_group")])
    device = next(x.device for x in tree_leaves(args) if isinstance(x, torch.Tensor))
    if membership_of(group, device) is None:  # Others get what they would have got.
        args = tree_map_only(torch.Tensor, _RESOLVERS[key], args)
    later_keys = keys.remove(getattr(torch.DispatchKey, key))
    return operator.redispatch(later_keys, *args, **keywords)


def install() -> None:
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace != "c10d" or not name.endswith("_"):
            continue
        operator = getattr(torch.ops.c10d, name).default
        if any(each.name == "process_group" for each in operator._schema.arguments):
            for key in _RESOLVERS:
                kernel = functools.partial(_kernel, operator, key)
                _library.impl(name, kernel, key, with_keyset=True)
