"""An extension that changes nothing in the verified calls writes to an activation later.

It runs in a process of its own, since an extension cannot be unloaded.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F

import recoup
from recoup._pytorch import extensions
from support import devices
from support.hazards import Net, loss_of, sample
from support.training import differences, train

FIRST_WRITE, STEPS = 3, 6


def whole(hidden):
    return hidden


def half_filled(hidden):
    """As a rotary embedding fills its result. The other half is never written."""
    out = hidden.new_empty(*hidden.shape, 2)[..., 0]
    return out.copy_(hidden)


def record(prepare, *, is_imported_late=False, **settings):
    def body(block, x, step):
        hidden = prepare(block.up(block.norm(x)))
        if step >= FIRST_WRITE or not is_imported_late:
            import pointer_writer

            with devices.bytes_at(pointer_writer.address_of(hidden), 4, hidden.device) as first:
                first.view(np.float32)[0] *= 3.0 if step >= FIRST_WRITE else 1.0
        return x + block.down(F.gelu(hidden))

    torch.manual_seed(0)
    model = Net(body)
    if settings:
        recoup.apply(model, **settings)
    return train(model, lambda step: loss_of(model(sample(), step)), STEPS)


def main():
    late = record(whole, is_imported_late=True, budget="min", offload=False)
    assert differences(late, record(whole)) == []
    for prepare in (whole, half_filled):
        assert differences(record(prepare, budget="min", offload=False), record(prepare)) == []


if __name__ == "__main__":
    assert not extensions.may_write_unseen()
    with devices.using(sys.argv[1]):
        main()
    assert extensions.may_write_unseen()
