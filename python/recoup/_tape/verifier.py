"""Decides what is checked of one call, and compares what backward finds with what forward had."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _engine
from .._devices.device import Device
from .._pytorch import extensions, private
from .._pytorch.storages import is_strided
from . import comparisons, messages
from .audits import Audits
from .history import BlockHistory
from .rerun import Outcome

_MOST_REPETITIONS = 3
# Attention kernels save their unused random seeds without ever writing to them.
_SEED_BYTES = 16
_CHUNK = 1024
#: Another order of sums moves a chunk's norm by less than this, or than its dtype's precision.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class _LateMismatch:
    title: str
    what: str
    is_excused: Callable[[], bool]
    history: BlockHistory

    def __call__(self) -> None:
        self.history.is_suspect = True
        if not self.is_excused():
            raise messages.late_error(self.title, self.what)


class Verifier:
    """A `Call` owns its verifier. To avoid a cycle, the call is passed to methods, not stored."""

    def __init__(
        self,
        call: _engine.Call,
        title: str,
        device: Device,
        history: BlockHistory,
        audits: Audits,
        *,
        block: int,
        is_first: bool,
    ) -> None:
        self._title = title
        self._history = history
        self._audits = audits
        self._has_missed_write = False
        self._waiting: list[comparisons.Comparison] = []
        self._results: _Results | None = None
        #: The checksums of saved tensors, by their places, and those that a re-run has got wrong.
        self._saved: dict[int, object] = {}
        self._changed: list[str] = []
        #: The checksums of the last two saved activations, by their places.
        self._checked: dict[int, object] = {}
        self._verifies = call.verifies = device.has_data and audits.verifies(block, is_first)
        call.checks_draws = device.has_data and audits.verify != "never"
        call.checks = call.checks_draws or (device.has_data and device.is_host)
        call.checks_saves = call.checks_draws and extensions.may_write_unseen()
        call.holds_many_checksums = call.verifies or is_first

    # --- Comparing ---

    def compare(
        self,
        expected: object,
        found: object,
        what: str | None,
        is_excused: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Whether two checksums are equal, or True if that is to be found out later.

        `what` names the error of a later mismatch. Without it they are compared at once.
        """
        if (
            what is None
            or not (isinstance(expected, Tensor) and isinstance(found, Tensor))
            or expected.shape != found.shape
            or not self._can_put_off(what)
        ):
            return comparisons.are_equal(expected, found)
        if what == "written argument":
            comparisons.before_backward(comparisons.Comparison(expected, found, self._miss_write))
            return True
        on_mismatch = _LateMismatch(self._title, what, is_excused, self._history)
        self._waiting.append(comparisons.Comparison(expected, found, on_mismatch))
        self.hand_in()
        return True

    def _can_put_off(self, what: str) -> bool:
        """Whether a comparison can wait. If it waits, a mismatch is too late for a fall-back."""
        history = self._history
        is_new = history.first_compared.setdefault(what, self._audits.steps) == self._audits.steps
        is_settled = not (is_new or history.is_suspect or self._audits.is_wary)
        # An extension may start to write in any step, and nothing but a replay shows that.
        is_exposed = what == "changed replay" and extensions.may_write_unseen()
        return is_settled and not (self._verifies or is_exposed)

    def _miss_write(self) -> None:
        self._has_missed_write = True
        self._audits.be_wary()

    def is_tape_complete(self) -> bool:
        """False if a Function has written to an argument without the tape knowing."""
        comparisons.read_before_backward()
        return not self._has_missed_write

    def hand_in(self) -> None:
        """Queues the comparisons that were put off, once a backward pass is running."""
        while self._waiting and private.backward_pass() >= 0:
            comparisons.after_backward(self._waiting.pop())

    def has_missed_extension(self, call: _engine.Call) -> bool:
        """Whether an extension was loaded during the call, so that its saves went unchecked."""
        is_unchecked = call.checks_draws and not (call.checks_saves or call.verifies)
        return is_unchecked and extensions.may_write_unseen()

    # --- What a re-run has to match ---

    @property
    def _expects_same_bits(self) -> bool:
        return self._audits.verify != "never" and not self._history.is_unrepeatable

    def checksums_of_operands(self, call: _engine.Call, args: object) -> list[object]:
        return list(map(call.checksum, _engine.flatten(args))) if self._expects_same_bits else []

    def note_saved(self, call: _engine.Call, place: int, tensor: Tensor) -> None:
        is_whole = tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()
        if is_whole and not (tensor.is_meta or tensor.is_quantized or _may_be_unwritten(tensor)):
            self._saved[place] = call.storage_checksum(tensor)

    def forget_saved(self, place: int) -> None:
        """For a tensor that was saved before it was filled."""
        self._saved.pop(place, None)

    def note_results(
        self, call: _engine.Call, results: list[Tensor], inputs: list[Tensor], *, roughly: bool
    ) -> None:
        """`roughly` also stores norms, which can tell a rounding error from a wrong result."""
        roughly = roughly or self._verifies or self._history.is_unrepeatable
        self._results = _Results(call, results, inputs, roughly=roughly)

    def inspector(self, call: _engine.Call) -> Callable[[int, Tensor], None] | None:
        """What compares the tensors that a re-run saves with forward's, if those were noted."""

        def inspect(place: int, tensor: Tensor) -> None:
            expected = self._saved.get(place)
            if expected is not None and not self.compare(
                expected, call.storage_checksum(tensor), None
            ):
                self._changed.append(f"{tensor.dtype} {list(tensor.shape)}")

        return inspect if self._saved else None

    def note_checked(self, call: _engine.Call, place: int, tensor: Tensor) -> None:
        self._checked[place] = call.checksum(tensor)

    def check_early_stop(self, call: _engine.Call, saved: list[Tensor], *, can_wait: bool) -> None:
        """For a re-run that has no results: raises unless its last activations are forward's."""
        what = "changed result" if can_wait else None
        for place, expected in self._checked.items():
            if not self.compare(expected, call.checksum(saved[place]), what):
                raise messages.rerun_error(self._title, "gave other values than forward")

    def rerun(
        self, call: _engine.Call, run: Callable[[], Outcome], *, can_wait: bool
    ) -> list[Tensor]:
        """What a re-run saved. Raises unless it did what forward did."""
        expected, history = self._results, self._history
        assert expected is not None
        self._changed.clear()
        saved, _, results, first_drawn = call.run_again(run)
        if can_wait and not (self._expects_same_bits or self._verifies):
            return saved
        pairs, is_close = expected.pairs(call, results), expected.closeness(results)
        what = "changed result" if can_wait else None
        problem = "gave other values than forward"
        if self._changed:
            problem = f"saved other values than forward ({self._changed[0]})"
        # With no checksums to compare, the error that led to this re-run stands.
        elif (can_wait or pairs) and all(self.compare(*pair, what, is_close) for pair in pairs):
            return saved
        # Atomics add in another order each time, so their re-runs also differ from each other.
        # Changed state would give equal re-runs, and another thread's draws would show in `drawn`.
        attempts = _MOST_REPETITIONS if pairs and is_close() else 0
        while attempts and not history.is_unrepeatable:
            attempts -= 1
            saved.clear()
            saved, _, results, drawn = call.run_again(run)
            history.is_unrepeatable = drawn == first_drawn and not all(
                comparisons.are_equal(first[1], later[1])
                for first, later in zip(pairs, expected.pairs(call, results), strict=False)
            )
        if history.is_unrepeatable and pairs and is_close():
            return saved
        raise messages.rerun_error(self._title, problem)


class _Results:
    """Checksums of what a call returned, to verify a re-run."""

    def __init__(
        self, call: _engine.Call, results: list[Tensor], inputs: list[Tensor], *, roughly: bool
    ) -> None:
        places = [i for i, t in enumerate(results) if is_strided(t) and not t.is_meta]
        # A returned argument may be a cache that later calls write to. A result without a gradient
        # may be memory that nobody wrote to.
        given = {id(tensor.untyped_storage()) for tensor in inputs if is_strided(tensor)}
        places = [i for i in places if id(results[i].untyped_storage()) not in given] or places
        self._places = [i for i in places if results[i].requires_grad] or places
        self._count = len(results)
        self._checksums = [call.checksum(results[i]) for i in self._places]
        self._norms = [_norms(results[i]) for i in self._places] if roughly else None

    def pairs(self, call: _engine.Call, results: list[Tensor]) -> list[tuple[object, object]]:
        """Forward's checksums, each with a re-run's."""
        if len(results) != self._count:
            return [(self._count, len(results))]
        found = [call.checksum(results[i]) for i in self._places]
        return list(zip(self._checksums, found, strict=True))

    def closeness(self, results: list[Tensor]) -> Callable[[], bool]:
        """A test of whether `results` are close to forward's. It does not keep them alive.

        Calling the test may wait for the device.
        """
        if self._norms is None or len(results) != self._count:
            return lambda: False
        rows = [
            (expected, _norms(results[place]), max(_precision(results[place].dtype), _ROUNDING))
            for place, expected in zip(self._places, self._norms, strict=True)
        ]
        return lambda: all(
            a.shape == b.shape and torch.allclose(a, b, tolerance, 0, equal_nan=True)
            for a, b, tolerance in rows
        )


def _precision(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def _norms(tensor: Tensor) -> Tensor:
    with private.no_dispatch():
        flat = private.make_alias(Tensor, tensor).reshape(-1)
        if flat.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            return torch.empty(0)
        whole = len(flat) // _CHUNK * _CHUNK
        # Only a GPU sums in fp32 without first copying the tensor.
        dtype = torch.promote_types(flat.dtype, torch.float32) if flat.is_cuda else None
        parts = (flat[:whole].view(-1, _CHUNK), flat[None, whole:])
        return torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts])


def _may_be_unwritten(tensor: Tensor) -> bool:
    """An attention kernel's seed, or the workspace of a kernel such as an LSTM's."""
    if tensor.dtype == torch.uint8 and tensor.ndim == 1:
        return True
    return not tensor.is_floating_point() and tensor.numel() * tensor.itemsize <= _SEED_BYTES
