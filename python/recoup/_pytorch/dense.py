"""Lets the extension read ordinary dense tensors without going through Python.

PyTorch's stable C functions give everything but a tensor's dispatch keys, storage and version, and
they take a handle that Python does not expose. The offsets of these four fields differ between
releases, so each is found by searching a probe tensor for its known value. If that fails, every
tensor is read through its Python attributes.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from .. import _engine
from . import moving, names, private

_C: Any = torch._C
_GETTERS = ("dim", "sizes", "strides", "storage_offset", "dtype", "storage_size", "device_index")
_ORDINARY_KEYS = (
    *("CPU", "AutogradCPU", "AutocastCPU"),
    *("CUDA", "AutogradCUDA", "AutocastCUDA"),
    *("Meta", "AutogradMeta", "ADInplaceOrView"),
    moving.MARK_NAME,  # A streamed weight is dense too.
)
_WORD_BYTES = 8
_MOST_OBJECT_WORDS, _MOST_IMPL_WORDS, _MOST_COUNTER_HALF_WORDS = 4, 26, 8
#: Higher than any reference count, so that a search cannot mistake one for the version.
_PROBE_VERSION = 77


def connect() -> bool:
    """Returns whether every offset and function was found."""
    with private.no_dispatch(), private.no_torch_function(), torch.inference_mode(False):
        plain = torch.empty(1, device="cpu")
        probes: list[Any] = [plain, private.negative_view(plain), torch.empty(1, device="meta")]
        storages = [(t._cdata, t.untyped_storage()._cdata) for t in probes]
        handle_word = _place([(id(t), t._cdata) for t in probes], _MOST_OBJECT_WORDS)
        keys = [(t._cdata, _C._dispatch_keys(t).raw_repr()) for t in probes]
        keys_word = _place(keys, _MOST_IMPL_WORDS)
        storage_word = _place(storages, _MOST_IMPL_WORDS)
        found = (handle_word, keys_word, storage_word, *_version_place(keys_word or 0))
    places = [place for place in found if place is not None]
    library = ctypes.CDLL(names.CPU_LIBRARY)
    functions: list[Any] = [getattr(library, f"aoti_torch_get_{name}", None) for name in _GETTERS]
    if len(places) < len(found) or None in functions:
        return False
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    _engine.connect_dense(*addresses, *places, _bits_of(_ORDINARY_KEYS))
    return True


def _place(samples: list[tuple[int, int]], most_words: int) -> int | None:
    """The index of the first word at which every sample `(address, value)` holds its value."""
    for word in range(most_words):
        if all(_word_at(address, word) == value for address, value in samples):
            return word
    return None


def _version_place(most_words: int) -> tuple[int | None, int | None]:
    """Which 64-bit word of a tensor points to its counter, and which 32-bit word is the version."""
    tensor = torch.empty(1, device="cpu")
    probes: list[Any] = [tensor, private.make_alias(torch.Tensor, tensor), tensor.data]
    rows = [[_word_at(t._cdata, word) for t in probes] for word in range(most_words)]
    # An alias shares the storage and the counter, and `.data` only the storage. Later words hold
    # padding, which can look the same by chance.
    words = [word for word, (own, alias, data) in enumerate(rows) if alias == own != data and own]
    if not words:
        return None, None
    counter = (ctypes.c_uint32 * _MOST_COUNTER_HALF_WORDS).from_address(rows[words[0]][0])
    for _ in range(_PROBE_VERSION):
        torch.autograd.graph.increment_version(tensor)
    return words[0], next((i for i, half in enumerate(counter) if half == _PROBE_VERSION), None)


def _word_at(address: int, word: int) -> int:
    return ctypes.c_uint64.from_address(address + word * _WORD_BYTES).value


def _bits_of(keys: Iterable[str]) -> int:
    sets = map(_C.DispatchKeySet, filter(None, map(_C._dispatch_key_parse, keys)))
    return int(functools.reduce(operator.or_, sets).raw_repr())
