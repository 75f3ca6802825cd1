"""How newcomers and a running job find each other, through a store that both can reach.

A newcomer takes a ticket, and raises a counter until it is invited. A grow would wait long for one
that has died meanwhile, so only those whose counters still rise are invited.
"""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

_BEAT_S, _POLL_S = 0.1, 0.5
_INVITATION = struct.Struct("<qq128s")


class Invitation(NamedTuple):
    nranks: int
    rank: int
    id: bytes


def await_invitation(store: dist.Store, timeout: timedelta) -> Invitation:
    ticket, end = store.add("tickets", 1), time.monotonic() + timeout.total_seconds()
    while not store.check([f"invitations/{ticket}"]):
        if time.monotonic() > end:
            raise TimeoutError(f"no running job has taken this rank in within {timeout}")
        store.add(f"beats/{ticket}", 1)
        time.sleep(_BEAT_S)
    return Invitation(*_INVITATION.unpack(store.get(f"invitations/{ticket}")))


class Admission:
    """Looks for newcomers while `is_in_charge`, on a thread, since the store's host may be lost."""

    def __init__(self, store: dist.Store, is_in_charge: Callable[[], bool]) -> None:
        self._store, self._is_in_charge = store, is_in_charge
        self._waiting: list[int] = []
        self._invited: set[int] = set()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="comm-newcomers", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        beats: dict[int, int] = {}
        with suppress(dist.DistError):  # Without its store the job goes on, but cannot grow.
            while not self._is_closed.wait(_POLL_S):
                if not self._is_in_charge():
                    continue
                tickets = range(1, self._store.add("tickets", 0) + 1)
                before, beats = beats, {t: self._store.add(f"beats/{t}", 0) for t in tickets}
                self._waiting = [t for t in before if beats[t] > before[t]]
        self._waiting = []

    def has_newcomers(self) -> bool:
        return not self._invited.issuperset(self._waiting)

    def invite(self, id: bytes, nranks: int) -> int:
        """Gives the number of ranks that there will be with the newcomers."""
        tickets = [ticket for ticket in self._waiting if ticket not in self._invited]
        self._invited.update(tickets)
        for rank, ticket in enumerate(tickets, nranks):
            invitation = _INVITATION.pack(nranks + len(tickets), rank, id)
            self._store.set(f"invitations/{ticket}", invitation)
        return nranks + len(tickets)

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(_POLL_S)
