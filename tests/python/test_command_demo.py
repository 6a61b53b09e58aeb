import re

import pytest

from recoup._devices import folders
from recoup.cli import main
from recoup.commands import _demo_training, demo
from support.gpu import standin


def test_demo_trains_three_ways_to_the_same_falling_loss(capsys, device, monkeypatch):
    if standin:  # It computes on the CPU.
        monkeypatch.setitem(_demo_training._SIZES, "cuda", _demo_training._SIZES["cpu"])
    argv = ["demo", "--steps", "3", "--layers", "3", "--frames", "2", "--device", device.type]
    assert main(argv) == 0
    output = capsys.readouterr().out
    rows = re.findall(
        r"^(plain|full \w+|recoup) +([\d.]+) MiB.* ([\d.]+) -> ([\d.]+)$", output, re.M
    )
    plain_peak, full_peak, lean_peak = (float(peak) for _, peak, _, _ in rows)
    assert lean_peak <= full_peak < plain_peak
    assert all(float(last) < float(first) for _, _, first, last in rows)
    assert output.count("identical") == 3
    sizes = re.search(
        r"with ([\d.]+) MiB of weights, under ([\d.]+) MiB.\n.* took ([\d.]+) MiB", output
    )
    weights, budget, used = map(float, sizes.groups())
    assert used <= 1.05 * budget < weights
    plain, lean = map(float, re.findall(r"holds ([\d.]+) MiB", output))
    assert lean < plain / 2


def test_demo_does_not_offload_to_a_folder_in_memory(monkeypatch, tmp_path):
    memory, disk = tmp_path / "memory", tmp_path / "disk"
    memory.mkdir()
    disk.mkdir()
    monkeypatch.chdir(disk)
    monkeypatch.setattr(demo.tempfile, "gettempdir", lambda: str(memory))
    monkeypatch.setattr(folders, "_file_system", lambda p: "ext4" if p == str(disk) else "tmpfs")
    assert demo._folder_on_a_disk() == str(disk)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [(["--steps", "1"], "3 or more"), (["--offload-dir", __file__], "not a folder")],
)
def test_mistake_is_one_line_and_status_two(argv, cause, capsys):
    assert main(["demo", *argv]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
