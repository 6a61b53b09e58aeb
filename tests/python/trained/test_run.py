"""`recoup run`, with no flag, on a script that moves a model which is larger than the card."""

from support.gpu import run_on_standin

SCRIPT = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)) for _ in range(32)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x

class Frozen(Net):
    pass

try:
    Frozen().requires_grad_(False).cuda()
except torch.OutOfMemoryError:
    print("a frozen model is left alone")

model = Net()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
model.cuda()
for _ in range(2):
    model(torch.ones(1, 512, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_trained_model_is_reached_before_a_move_that_would_not_fit(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    card = {"STANDIN_MIB": "1080", "STANDIN_CONTEXT_MIB": "1024"}  # 56 MiB, for 64 of weights
    done = run_on_standin("-m", "recoup", "run", script, **card)
    assert done.returncode == 0, done.stderr
    assert "a frozen model is left alone" in done.stdout
    assert "Net: 2 steps" in done.stderr
