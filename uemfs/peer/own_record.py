"""A server's own record, to which each of its parts publishes what it knows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import msgspec

from uemfs.model.record import Facts, Patch, ServerRecord


class OwnRecord:
    def __init__(self, name: str, facts: Facts, on_change: Callable[[Patch], None]) -> None:
        self.record = ServerRecord(name, facts=facts)
        self._on_change = on_change
        self._is_deferring = False
        self._deferred: Patch | None = None
        self._told: dict[str, str | None] = {}  # the keys in `_deferred`, as others know them
        on_change(Patch(name, holds=(), facts=facts, whole=True))

    @property
    def name(self) -> str:
        return self.record.name

    def publish(self, patch: Patch) -> None:
        """Entries of `info` that change nothing are not passed on."""
        known = self.record.info
        patch.info = {key: value for key, value in patch.info.items() if known.get(key) != value}
        if not (patch.info or patch.grants or patch.holds is not None or patch.facts):
            return
        if not (self._is_deferring or self._deferred):
            self.record.apply(patch)
            self._on_change(patch)
            return
        for key in patch.info:
            self._told.setdefault(key, known.get(key))
        self.record.apply(patch)
        self._deferred = self._deferred or Patch(self.name)
        self._deferred.merge(patch)
        if not self._is_deferring:
            self.flush()

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Changes in this block are passed on only with the next other change, or at `flush`."""
        was_deferring, self._is_deferring = self._is_deferring, True
        try:
            yield
        finally:
            self._is_deferring = was_deferring

    def flush(self) -> None:
        if patch := self._deferred:
            told, self._told, self._deferred = self._told, {}, None
            patch.info = {key: value for key, value in patch.info.items() if told[key] != value}
            self._on_change(patch)

    def show(self, info: Mapping[str, str | None]) -> None:
        self.publish(Patch(self.name, dict(info)))

    def show_jobs(self, has_jobs: bool, last_end: float, users: tuple[str, ...] | None) -> None:
        facts = msgspec.structs.replace(
            self.record.facts, has_jobs=has_jobs, last_end=last_end, job_users=users
        )
        if facts != self.record.facts:
            self.publish(Patch(self.name, facts=facts))
