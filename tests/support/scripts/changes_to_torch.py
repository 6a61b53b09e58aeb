"""Prints which of torch's functions and methods recoup has replaced or added, at two moments.

It runs in a process of its own, so that recoup has changed nothing yet.
"""

import gc
import importlib
import json
import sys

import torch

import recoup
from support import devices
from support.checkpointing import STYLES, record


def callables():
    """Of each module of torch that is loaded, and of its classes, with their code."""
    modules = {name: m for name, m in sys.modules.items() if name.partition(".")[0] == "torch"}
    owners = {name: vars(module) for name, module in modules.items()}
    for name, members in list(owners.items()):
        for value in list(members.values()):
            if issubclass(type(value), type) and value.__module__ == name:
                owners[f"{name}.{value.__qualname__}"] = vars(value)
    kinds = type(callables), type(len), classmethod, staticmethod, property, type(torch.Tensor.add)
    return {
        owner: {
            key: (value, getattr(value, "__code__", None))
            for key, value in members.items()
            if type(value) in kinds or type(value).__module__.startswith("recoup")
        }
        for owner, members in owners.items()
    }


def changed_since(before):
    now = callables()
    return sorted(
        f"{owner}.{key}"
        for owner, members in before.items()
        for key in members.keys() | now[owner].keys()
        if members.get(key) != now[owner].get(key)
    )


def main():
    model, found = STYLES["offloaded_wrapper"](), {}
    record(model, steps=1)  # PyTorch patches itself at the first use of some of its parts.
    torch.optim.SGD(model.parameters()).step()
    importlib.import_module("torch._inductor.output_code")
    before = callables()

    def look(*_):
        found.setdefault("in_forward", changed_since(before))

    handle = recoup.apply(model, budget="min")
    record(model)
    with model.blocks[0].up.register_forward_hook(look):
        record(model, steps=1)
    handle.remove()
    gc.collect()
    print(json.dumps(found | {"after_remove": changed_since(before)}))


if __name__ == "__main__":
    with devices.using(sys.argv[1]):
        main()
