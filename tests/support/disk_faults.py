"""Trains on a disk that misbehaves. Each scenario runs in a forked child, and prints one line.

LD_PRELOAD=faulty_disk.so python -m support.disk_faults FOLDER
"""

import ctypes
import enum
import functools
import json
import os
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch

import recoup
from support.hazards import Net, loss_of, noisy, sample

Fault = enum.IntEnum("Fault", "FULL FAIL SHORT CHANGE SLOW CTRL_C KILL CUT")
READS, WRITES, ALWAYS = 0, 1, 2**30
SETTINGS = {"min": {"budget": "min"}, "full_offload": {"policy": "full_offload"}}
SCENARIOS = {}
disk = ctypes.CDLL(None)


class Training:
    def __init__(self, folder, settings):
        self.folder = folder
        torch.manual_seed(0)
        self.model = Net(noisy)
        self.expected = self.gradients()
        self.handle = recoup.apply(self.model, offload_dir=folder, **settings)

    def gradients(self, between=lambda: None):
        self.model.zero_grad()
        torch.manual_seed(1)
        loss = loss_of(self.model(sample()))
        between()
        loss.backward()
        return [parameter.grad for parameter in self.model.parameters()]

    def step(self, between=lambda: None):
        """Checks the gradients, and returns the bytes that were offloaded."""
        assert all(map(torch.equal, self.gradients(between), self.expected))
        return self.handle.stats().offloaded_bytes

    def descriptors(self):
        links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        return [link for link in links if os.readlink(link).startswith(f"{self.folder}/")]


def scenario(*variants):
    def register(function):
        for variant in variants or [()]:
            name = "-".join([function.__name__, *(getattr(v, "name", str(v)) for v in variant)])
            SCENARIOS[name] = functools.partial(lambda v, t: function(t, *v), variant)

    return register


@scenario((Fault.FULL, 0), (Fault.FULL, 1), (Fault.FAIL, 0), (Fault.FAIL, 1))
def failed_writes_fall_back_with_one_warning(training, fault, good_writes):
    disk.inject(WRITES, fault, good_writes, ALWAYS)
    with pytest.warns(recoup.RecoupWarning, match="offloading failed: cannot write") as caught:
        for _ in range(3):
            training.step()
    assert len(caught) == 1
    assert disk.injected(WRITES) > 0


@scenario()
def limit_on_file_size_falls_back(training):
    training.handle.remove()
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    training.handle = recoup.apply(training.model, policy="offload", offload_dir=training.folder)
    with pytest.warns(recoup.RecoupWarning, match="File too large"):
        training.step()


@scenario((READS, Fault.SHORT), (WRITES, Fault.SHORT), (READS, Fault.SLOW), (WRITES, Fault.SLOW))
def short_or_slow_transfers_change_nothing(training, direction, fault):
    disk.inject(direction, fault, 0, ALWAYS)
    assert training.step() > 0
    assert disk.injected(direction) > 0


@scenario((Fault.FAIL,), (Fault.CHANGE,))
def one_bad_read_is_tried_again(training, fault):
    disk.inject(READS, fault, 0, 1)
    assert training.step() > 0
    assert disk.injected(READS) == 1


@scenario((Fault.FAIL,), (Fault.CHANGE,))
def bad_reads_raise(training, fault):
    disk.inject(READS, fault, 0, ALWAYS)
    cause = "cannot read from" if fault == Fault.FAIL else "came back changed"
    with pytest.raises(recoup.RecoupError, match=f"blocks.\\d: cannot restore.*{cause}"):
        training.step()
    with pytest.warns(recoup.RecoupWarning, match="offloading failed"):
        training.step()


@scenario()
def file_cut_short_raises(training):
    disk.inject(READS, Fault.CUT, 0, 1)  # At forward's end the writes may still be to come.
    with pytest.raises(recoup.RecoupError, match=r"cut short|came back changed"):
        training.step()
    with pytest.warns(recoup.RecoupWarning, match="offloading failed"):
        training.step()


@scenario()
def removed_folder_changes_nothing(training):
    assert training.step(training.folder.rmdir) > 0
    assert training.step() > 0
    training.folder.mkdir()


@scenario()
def forked_data_loader_changes_nothing(training):
    class Descriptors(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return len(training.descriptors())

    def load():
        loader = torch.utils.data.DataLoader(
            Descriptors(), num_workers=1, multiprocessing_context="fork"
        )
        assert [int(count) for count in loader] == [0, 0]

    disk.inject(WRITES, Fault.SLOW, 0, ALWAYS)  # So that some are under way at the fork.
    assert training.step(load) > 0


@scenario((READS,), (WRITES,))
def ctrl_c_ends_the_wait_for_a_crawling_disk(training, direction):
    """The disk moves one page at a time, and the smallest value has sixteen."""
    disk.inject(direction, Fault.CTRL_C, 0, ALWAYS)
    with pytest.raises(KeyboardInterrupt):
        training.step()
    assert disk.injected(direction) < 8
    disk.inject(direction, 0, 0, 0)
    assert training.step() > 0


@scenario()
def signal_that_raises_nothing_changes_nothing(training):
    caught = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    disk.inject(READS, Fault.CTRL_C, 0, 4)
    assert training.step() > 0
    assert caught == [signal.SIGINT]


@scenario()
def kill_leaves_no_file(training):
    def die():
        victim = Training(training.folder, {"policy": "offload", "disk_budget": "1GiB"})
        disk.inject(WRITES, Fault.KILL, 2, 1)
        victim.step()

    assert in_child(die) == -signal.SIGKILL


@scenario()
def file_has_no_name_and_is_private(training):
    (status,) = map(os.stat, training.descriptors())
    assert status.st_size > 0
    assert status.st_nlink == 0
    assert status.st_mode & 0o077 == 0


def in_child(function):
    child = os.fork()
    if child == 0:
        try:
            function()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def play(name, setting, folder):
    problem = None
    try:
        folder.mkdir()
        training = Training(folder, SETTINGS[setting])
        assert min(training.step(), training.step()) > 0
        SCENARIOS[name](training)
        disk.inject(READS, 0, 0, 0)
        disk.inject(WRITES, 0, 0, 0)
        training.step()
        assert list(folder.iterdir()) == []
    except BaseException:
        problem = traceback.format_exc()
    print(json.dumps([name, setting, problem]), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", recoup.RecoupWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, (name, setting) in enumerate((n, s) for n in SCENARIOS for s in SETTINGS):
        in_child(functools.partial(play, name, setting, Path(sys.argv[1]) / str(number)))
