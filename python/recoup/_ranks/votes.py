"""What the ranks that train one model decide together: to refuse a step, and to re-run a block.

Each decision is one key in the store, which the first writer settles for all. So a rank that stops
waiting leaves no doubt behind, and no wait has to be endless.
"""

from __future__ import annotations

import json
import weakref
import zlib

from torch import nn

from ..errors import BudgetError, RecoupError
from .ranks import Store, group_store

#: How long to wait for the votes of ranks that manage the same model, and may be compiling it.
PATIENCE_SECONDS = 300.0
#: How long to wait for a rank that may not manage the model, or that may refuse a step. Such a
#: rank may run fewer forwards, and be waiting in a collective. A late refusal counts a step later.
SHORT_PATIENCE_SECONDS = 10.0

_GO, _HOLD = "go", "hold"
_YES, _NO, _UNANSWERED = "yes", "no", "unanswered"
_REMEMBERED_STEPS = 64


class Ranks:
    """The ranks that manage a model of the same class with the same blocks."""

    def __init__(self, model: nn.Module | None, block_names: list[str]) -> None:
        self.name = f"{type(model).__name__}-{zlib.crc32(' '.join(block_names).encode()):x}"
        self.lacks_voters = False
        self._turn = 0
        self._in_doubt = False
        self._store: Store | None = None
        self.store()  # So the others know early that this rank is worth waiting for.
        _all_ranks.add(self)

    def close(self) -> None:
        self._in_doubt = False
        if self._store is not None and self._store is group_store():
            self._lift_doubt(self._store)

    def store(self) -> Store | None:
        store = group_store()
        if store is not self._store:
            self._store, self._turn = store, 0
        key = f"{self.name}/ranks"
        if store is not None and not store.turns[key]:
            store.turns[key] = 1
            store.add(key, 1)
        return store

    def patience_seconds(self, store: Store) -> float:
        is_everywhere = store.add(f"{self.name}/ranks", 0) >= store.size
        return PATIENCE_SECONDS if is_everywhere else SHORT_PATIENCE_SECONDS

    def admit_step(self, refusal: BudgetError | None, *, is_new: bool, in_doubt: bool) -> None:
        """Raises on every rank if one refuses. A late refusal raises on all at the next step.

        `is_new` is false if the last forward has had no backward, as other ranks may not have run
        that forward. `in_doubt` says that this rank may refuse the next step, so the others wait.
        """
        store = self.store()
        if store is None:
            if refusal is not None:
                raise refusal
            return
        if is_new or not self._turn:
            self._take_turn(store)
        turn, self._in_doubt = self._turn, in_doubt
        # Before the verdict, as no collective comes between a refusal and the next attempt.
        earlier = self._raise_doubt(store, turn + 1)
        if refusal is None:
            verdict = store.claim(self._key(turn), _GO)
        else:
            verdict = self._refuse(store, turn, refusal)
        if earlier:
            store.add(f"{self._key(earlier)}/doubts", -1)
        if verdict == _HOLD:
            verdict = self._await_doubters(store, turn)
        if verdict != _GO:
            self._turn = 0
            raise refusal or _error_from(verdict)
        if refusal is not None and self._refuse(store, turn + 1, refusal) == _GO:
            raise refusal  # The others are not waiting for this rank.

    def _key(self, turn: int) -> str:
        return f"{self.name}/step/{turn}"

    def _take_turn(self, store: Store) -> None:
        key = f"{self.name}/step"
        store.turns[key] += 1
        self._turn = store.turns[key]
        if store.rank == 0 and self._turn > _REMEMBERED_STEPS:
            store.erase(self._key(self._turn - _REMEMBERED_STEPS))

    def _raise_doubt(self, store: Store, turn: int) -> int:
        """Makes the others wait at step `turn`, if this rank may refuse that step.

        Returns the earlier step at which they need no longer wait for this rank, or 0.
        """
        key = f"{self.name}/doubted"
        earlier = store.turns[key]
        # A generator and its critic are often alike, and then take turns under one name.
        in_doubt = any(ranks._in_doubt and ranks.name == self.name for ranks in _all_ranks)
        if earlier >= turn:
            return 0
        store.turns[key] = turn if in_doubt else 0
        if in_doubt:
            store.add(f"{self._key(turn)}/doubts", 1)
            store.claim(self._key(turn), _HOLD)
        return earlier

    def _lift_doubt(self, store: Store) -> None:
        if turn := store.turns.pop(f"{self.name}/doubted", 0):
            store.add(f"{self._key(turn)}/doubts", -1)

    def _refuse(self, store: Store, turn: int, refusal: BudgetError) -> str:
        text = json.dumps([f"rank {store.rank}: {refusal}", refusal.floor_bytes])
        verdict = store.claim(self._key(turn), text)
        return store.claim(self._key(turn), text, _HOLD) if verdict == _HOLD else verdict

    def _await_doubters(self, store: Store, turn: int) -> str:
        key = self._key(turn)
        store.wait_until(
            lambda: store.add(f"{key}/doubts", 0) <= 0 or store.claim(key, _GO) != _HOLD,
            SHORT_PATIENCE_SECONDS,
        )
        return store.claim(key, _GO, _HOLD)


_all_ranks: weakref.WeakSet[Ranks] = weakref.WeakSet()


def _error_from(verdict: str) -> BudgetError:
    return BudgetError(*json.loads(verdict))


class RerunVote:
    """Whether a block that communicates is re-run: on every rank, always, or on none."""

    def __init__(self, ranks: Ranks, block_name: str, module: nn.Module | None) -> None:
        self._ranks = ranks
        self._block_name = block_name
        self._module = weakref.ref(module) if module is not None else lambda: None
        self._answer: bool | None = None

    def vote(self, wish: bool) -> bool:
        """Yes if every rank can re-run the block, and one wishes to."""
        store = self._ranks.store()
        if store is None:
            return wish
        if self._answer is None:
            verdict, module = self._count_votes(store, self._next_key(store), wish), self._module()
            # If only this rank has called `apply` again, the others stand by the earlier answer.
            stands = verdict == _UNANSWERED and module is not None and _answers.get(module, False)
            self._settle(verdict == _YES or stands)
        return bool(self._answer)

    @property
    def binds(self) -> bool:
        """Whether the ranks have agreed to re-run the block."""
        return bool(self._answer)

    def may_skip_rerun(self) -> bool:
        """Whether this call may skip its re-run. After a vote to re-run, all ranks must agree."""
        store = self._ranks.store() if self.binds else None
        if store is None:
            return True
        return self._count_votes(store, self._next_key(store, "exception"), False) == _NO

    def note_call(self, reruns: bool, may_skip: bool | None) -> None:
        """A rank that has not voted by the end of its first call cannot re-run, and says so.

        `may_skip` is what `may_skip_rerun` has said of this call, if it was asked.
        """
        if self._answer is None and (store := self._ranks.store()) is not None:
            self._settle(False)
            store.claim(self._next_key(store), _NO)
        elif not (reruns or (self.may_skip_rerun() if may_skip is None else may_skip)):
            raise RecoupError(
                f"{self._block_name} communicates, and the other ranks will run it again in "
                "backward, but on this rank it has now done something that cannot be repeated. "
                "Raise the budget or offload so that it is not re-run, or leave it out with "
                "blocks=."
            )

    def _settle(self, answer: bool) -> None:
        self._answer = answer
        if (module := self._module()) is not None:
            _answers[module] = answer

    def _next_key(self, store: Store, question: str = "rerun") -> str:
        key = f"{self._ranks.name}/{question}/{self._block_name}"
        store.turns[key] += 1
        return f"{key}/{store.turns[key]}"

    def _count_votes(self, store: Store, key: str, wish: bool) -> str:
        if wish:
            store.add(f"{key}/wishes", 1)
        if store.add(f"{key}/votes", 1) == store.size:
            store.claim(key, _YES if store.add(f"{key}/wishes", 0) else _NO)
        # Whoever has missed one vote is not waited for at each of the other blocks.
        seconds = 0.0 if self._ranks.lacks_voters else self._ranks.patience_seconds(store)
        store.wait_until(lambda: store.has(key), seconds)
        verdict = store.claim(key, _UNANSWERED)
        self._ranks.lacks_voters = verdict == _UNANSWERED
        return verdict


_answers: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
