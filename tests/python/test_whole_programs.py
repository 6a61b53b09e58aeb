"""Programs drawn from seeds train on a GPU that torch's checkpoint just fits, with its results."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.whole_gpu
def test_programs_train_and_equal_one_reference():
    """In a process whose allocator has no past. In seed 14 the card is too full for a checksum."""
    command = [sys.executable, "-m", "support.whole_programs", "8", "20"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("12 programs, 0 faults")
