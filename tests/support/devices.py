"""The device on which the tests' models and inputs are made, and what depends on its kind.

`torch.set_default_device` would not do: it adds a mode that ordinary training does not have, and it
would hide a tensor that recoup itself makes on the wrong device.
"""

import contextlib
import ctypes
import functools

import numpy as np
import torch

import recoup

_current = [torch.device("cpu")]


def current():
    """The CPU, unless a test has the fixture `on_device` or `on_gpu`."""
    return _current[-1]


@contextlib.contextmanager
def using(device):
    _current.append(torch.empty(0, device=device).device)
    try:
        yield current()
    finally:
        _current.pop()


def seed(number):
    """`torch.manual_seed` is slow while CUDA has not started, as it notes the caller's stack."""
    torch.default_generator.manual_seed(number)
    if current().type == "cuda":
        torch.cuda.manual_seed(number)


def rng_state(device):
    """Of the CPU's generator, and of the device's."""
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


@contextlib.contextmanager
def measure_requested(device):
    """`recoup.measure_peak`, without what CUDA's allocator adds. That is up to 1 MiB for a large
    tensor, and depends on what its cache held, which would blur a comparison of two runs."""

    def requested(which):
        return torch.cuda.memory_stats(device)[f"requested_bytes.all.{which}"]

    with recoup.measure_peak(device) as peak:
        start_bytes = requested("current") if device.type == "cuda" else None
        yield peak
    if start_bytes is not None:
        peak.bytes = requested("peak") - start_bytes


def peak_of(step):
    """The most that `step()` adds on the current device."""
    with recoup.measure_peak(current()) as peak:
        step()
    return peak.bytes


@contextlib.contextmanager
def array_of(tensor):
    """A tensor's fp32 values as an array, which is read and written with no operator.

    On a GPU they travel through `data_ptr()` and the driver, much as a Triton kernel reaches them.
    """
    if not tensor.is_cuda:
        yield tensor.detach().numpy()
        return
    count = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    with bytes_at(tensor.data_ptr(), 4 * count, tensor.device) as span:
        yield np.ndarray(tensor.shape, np.float32, span, strides=[4 * n for n in tensor.stride()])


@contextlib.contextmanager
def bytes_at(address, count, device):
    """Memory of a device as an array, which is written back if it was changed."""
    if device.type == "cpu":
        yield np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))
        return
    span = np.empty(count, np.uint8)
    _copy("cuMemcpyDtoHAsync_v2", span.ctypes.data, address, count)
    before = span.copy()
    yield span
    if not np.array_equal(span, before):
        _copy("cuMemcpyHtoDAsync_v2", address, span.ctypes.data, count)


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _copy(name, to, source, count):
    stream = torch.cuda.current_stream()
    stream.synchronize()  # This also gives a new thread its context.
    arguments = map(ctypes.c_void_p, (to, source, count, stream.cuda_stream))
    assert getattr(_driver(), name)(*arguments) == 0
    stream.synchronize()
