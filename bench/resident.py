"""Trains blocks of Wan 1.3B in several processes, and reads the kernel's count of their memory."""

import ctypes
import gc
import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
from diffusers import WanTransformer3DModel

MIB = 2**20
FULL, RECOUP = "full checkpointing", "recoup"
_TEXT_WIDTH = 256

Result = TypeVar("Result")


def resident_bytes(name: str = "VmRSS") -> int:
    found = re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def restart_with_a_lean_heap() -> None:
    """Or glibc keeps much of what is freed."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"MALLOC_MMAP_THRESHOLD_": str(MIB)})


def build(layers: int, heads: int = 12, ffn_width: int = 8960) -> Any:
    """The text encoder's width is cut, so that nearly all weights are the blocks'."""
    torch.manual_seed(0)
    return WanTransformer3DModel(
        num_layers=layers, num_attention_heads=heads, ffn_dim=ffn_width, text_dim=_TEXT_WIDTH
    )


def loss_of(model: Any, tokens: int) -> torch.Tensor:
    """On a clip of four frames, 16 tokens wide."""
    draw = torch.Generator().manual_seed(2)
    clip, noise = torch.randn(2, 1, 16, 4, tokens // 32, 32, generator=draw)
    prompt = torch.randn(1, 64, _TEXT_WIDTH, generator=draw)
    velocity = model((clip + noise) / 2, torch.tensor([500]), prompt, return_dict=False)[0]
    return torch.nn.functional.mse_loss(velocity, noise - clip)


def bare_process_bytes(train: Callable[[Any], object]) -> int:
    """With PyTorch's kernels loaded and its threads started, but without a model."""
    train(build(layers=1, heads=1, ffn_width=64))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident_bytes()


def take_turns(
    train: Callable[[str], Iterator[Result]], names: list[str], steps: int
) -> tuple[dict[str, list[Result]], dict[str, str]]:
    """Runs `train(name)` in a process for each name, one step at a time.

    Returns the steps of those that finished, and why each of the others did not.
    """
    context = multiprocessing.get_context("spawn")
    pipes, failures = {}, {}
    results: dict[str, list[Result]] = {name: [] for name in names}
    processes = []
    for name in names:
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(train, name, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    for _ in range(steps):
        for name in list(results):
            try:
                pipes[name].send(True)
                answer = pipes[name].recv()
            except (EOFError, OSError):
                answer = "its process has died"
            if isinstance(answer, str):
                failures[name] = answer
                del results[name]
            else:
                results[name].append(answer)
    for name in results:
        pipes[name].send(False)
    for process in processes:
        process.join()
    return results, failures


def _serve(train: Callable[[str], Iterator[Result]], name: str, pipe: Connection) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    steps = train(name)
    try:
        while pipe.recv():
            pipe.send(next(steps))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:120])
