"""Trains one of the hazards' small networks with and without recoup, on any device."""

import torch

import recoup

from .hazards import DIM, TOKENS, loss_of
from .training import differences, train


def record_of(build, device, settings=None, *, batch=2, steps=4):
    """What `train` gives with the buffers, and the handle. With no settings, recoup is left out."""
    torch.manual_seed(0)
    model = build().to(device)
    handle = None if settings is None else recoup.apply(model, **settings)

    def loss_at(_):
        return loss_of(model(torch.randn(batch, TOKENS, DIM).to(device).requires_grad_()))

    return train(model, loss_at, steps) | dict(model.named_buffers()), handle


def assert_exact(build, device, settings, **options):
    """Returns the statistics of the last step."""
    expected, _ = record_of(build, device, **options)
    found, handle = record_of(build, device, settings, **options)
    handle.remove()
    assert differences(found, expected) == []
    return handle.stats()
