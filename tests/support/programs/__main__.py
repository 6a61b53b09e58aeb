"""The long run of the property test: `PYTHONPATH=tests python -m support.programs 0 20000`."""

import argparse
import gc
import sys
import tempfile

import torch

from .. import devices
from . import fault_in, generate, is_refused, trial

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, help="how many programs")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()
torch.set_num_threads(1)
gc.freeze()  # Full collections would spend most of the time on PyTorch's own objects.
faults = refused = corrected = finished = dropped = 0
with tempfile.TemporaryDirectory() as folder, devices.using(options.device):
    for seed in range(options.first, options.first + options.count):
        plain, managed = trial(generate(seed), folder)
        finished += plain.error is None
        refused += is_refused(managed)
        corrected += any(step in managed.corrected.values() for step in managed.steps)
        dropped += any(s.recomputed_bytes or s.offloaded_bytes for s in managed.stats if s)
        if fault := fault_in(plain, managed):
            faults += 1
            print(f"seed {seed}: {fault}", flush=True)
print(
    f"{options.count} programs from seed {options.first}: {finished} ran to the end in plain "
    f"training, {dropped} had values dropped, {faults} faults. Of those that plain training gets "
    f"wrong, {refused} were refused and {corrected} came out right."
)
sys.exit(faults > 0)
