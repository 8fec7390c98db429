"""Which backend of PyTorch's moves the tensors of each kind of device."""

import os

import torch
import torch.distributed as dist

from muster._errors import Error

BACKEND = "muster"
VARIABLE = "MUSTER_TORCH_DELEGATE"


def accelerator() -> str | None:
    """The kind that PyTorch was built for. Asking starts no driver."""
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def asked_for() -> dict[str, str]:
    """What the variable says, by kind of device."""
    text = os.environ.get(VARIABLE, "")
    asked = {}
    for entry in filter(str.strip, text.lower().split(",")):
        device, _, name = map(str.strip, entry.partition(":"))
        if device not in ("cpu", "cuda", accelerator()) or not name or device in asked:
            raise Error(
                f'{VARIABLE} is "{text}". It takes a backend for each kind of device, '
                'as in "cpu:gloo,cuda:nccl".',
                "INVALID_ARGUMENT",
            )
        if name != BACKEND and not _is_available(name):
            raise Error(
                f'{VARIABLE} names "{name}", and this PyTorch has no such backend.',
                "INVALID_ARGUMENT",
            )
        asked[device] = name
    return asked


def delegates() -> dict[str, str]:
    """By kind of device. muster itself moves the tensors of all others."""
    names = {}
    if (kind := accelerator()) and torch.accelerator.device_count() > 0:
        usual = dist.Backend.default_device_backend_map.get(kind, BACKEND)
        # Gloo is the usual one where it would copy through the host, as muster does.
        if usual != "gloo" and _is_available(usual):
            names[kind] = usual
    names.update(asked_for())
    return {kind: name for kind, name in names.items() if name != BACKEND}


def _is_available(name: str) -> bool:
    return name.upper() in dist.Backend._plugins or dist.is_backend_available(name)
