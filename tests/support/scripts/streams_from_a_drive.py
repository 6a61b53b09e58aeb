"""On the hollow stand-in: prints a step's seconds, its bytes read, and the measured rate."""

import tempfile
import time

import torch

import recoup
import standin
from support.streaming import Block, Net

model, x = Net(lambda: Block(512)), torch.ones(16, 512, device="cuda", requires_grad=True)
with tempfile.TemporaryDirectory() as folder:
    handle = recoup.apply(model, device="cuda", weights="stream", host_budget=0, offload_dir=folder)
    for _ in range(3):
        with standin.counting() as counted:
            began = time.perf_counter()
            model(x).sum().backward()
            torch.cuda.synchronize()
    rate, *_ = handle._installed.weights.placement.link()
    print(time.perf_counter() - began, counted["drive_bytes_read"], rate)
