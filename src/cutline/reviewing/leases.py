"""Reserves each caption for the browser tab that shows it, so that no two people correct it."""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass

from cutline.reviewing.corrections import CorrectionSet
from cutline.reviewing.entries import CaptionEntry

# An open tab renews its lease every few seconds, or once a minute while it is in the background.
_LEASE_SECONDS = 150


@dataclass(frozen=True)
class Lease:
    entry: CaptionEntry
    rater: str
    expiry_time: float


class LeaseTable:
    """Each client, which is one tab, holds at most one lease."""

    def __init__(self, corrections: CorrectionSet) -> None:
        self._corrections, self._lock = corrections, threading.RLock()
        self._leases: dict[str, Lease] = {}

    def list_leases(self, excluded_client: str | None = None) -> list[Lease]:
        """Return the current leases on unreviewed entries."""
        with self._lock:
            now = time.monotonic()
            self._leases = {
                client: lease
                for client, lease in self._leases.items()
                if lease.expiry_time > now and not lease.entry.is_reviewed
            }
            return [lease for client, lease in self._leases.items() if client != excluded_client]

    def acquire_lease(self, entry: CaptionEntry | None, client: str, rater: str) -> None:
        """Replace or renew the lease of `client`. None releases it."""
        with self._lock:
            self._leases.pop(client, None)
            if entry:
                self._leases[client] = Lease(entry, rater, time.monotonic() + _LEASE_SECONDS)

    def lease_next_entry(
        self, client: str, rater: str, skipped: Collection[int] = ()
    ) -> CaptionEntry | None:
        """Lease the most urgent entry that no other client holds and that is not in `skipped`."""
        with self._lock:
            excluded = {*skipped, *(lease.entry.index for lease in self.list_leases(client))}
            entries = self._corrections.find_pending(lambda entry: entry.index not in excluded, 1)
            self.acquire_lease(entry := next(iter(entries), None), client, rater)
            return entry
