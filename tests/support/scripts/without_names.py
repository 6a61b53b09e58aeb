"""Trains with each of the given private names of PyTorch taken away, and prints what happens.

Each name gets a fork of its own, in which recoup has not yet been imported.
"""

import ctypes
import functools
import json
import os
import sys
import types
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES = {"torch": torch, "Module": nn.Module, "OpOverload": torch._ops.OpOverload}


class Gone:
    def __get__(self, instance, owner=None):
        raise AttributeError("it has been taken away")

    def __set__(self, instance, value):
        pass


def hiding(find, hidden):
    def find_others(self, name):
        if name == hidden:
            raise AttributeError(name)
        return find(self, name)

    return find_others


def take_away(name):
    root, *path, last = name.split(".")
    if root.startswith("lib"):
        ctypes.CDLL.__getitem__ = hiding(ctypes.CDLL.__getitem__, last)
        return
    owner = functools.reduce(getattr, path, CLASSES[root])
    if owner is torch.ops.aten:
        vars(owner).pop(last, None)
        type(owner).__getattr__ = hiding(type(owner).__getattr__, last)
    elif owner is torch._C.StorageBase:
        torch._C.StorageBase = types.SimpleNamespace()
    elif isinstance(owner, type):
        setattr(owner, last, Gone())
    else:
        vars(owner).pop(last, None)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Block(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(Twice.apply(super().forward(x)).sin(), 0.25)


def gradients(model, call):
    model.zero_grad()
    torch.manual_seed(0)
    for _ in range(3):
        x = torch.ones(64, 16)
        for block in model:
            x = call(block, x)
        x.sum().backward()
    return [parameter.grad.tolist() for parameter in model.parameters()]


def outcome(model, expected):
    import recoup

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            handle = recoup.apply(model, budget="min", blocks=Block)
        except recoup.RecoupError as error:
            return {"refusal": str(error)}
        is_exact = gradients(model, Block.__call__) == expected
    said = [str(each.message) for each in caught if each.category is recoup.RecoupWarning]
    return {"warnings": said, "is_exact": is_exact and handle.stats().steps == 3}


def main():
    torch.set_num_threads(1)
    model = nn.ModuleList(Block(16, 16) for _ in range(3))
    expected = gradients(model, functools.partial(checkpoint, use_reentrant=False))
    for entry in sys.argv[1:]:
        if not os.fork():
            for name in entry.split():
                take_away(name)
            print(json.dumps([entry, outcome(model, expected)]), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
