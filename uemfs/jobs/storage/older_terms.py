"""Keeping the meaning of stored paths that test a tag whose name has since become a term's."""

import re

from msgspec.structs import replace

from uemfs.model.events import Event, Submitted
from uemfs.model.query import as_tests
from uemfs.model.term_table import FIRST_TERMS, TERMS
from uemfs.store.database import Database, Statement, pack, unpack

_SETTING = "terms"
_SUBMISSIONS = "SELECT number, event FROM jobs CROSS JOIN events USING (number) WHERE seq = 0"


def migrate_terms(database: Database) -> None:
    """Once for each release that adds terms."""
    known = database.setting(_SETTING, frozenset[str], FIRST_TERMS)
    if not (added := TERMS.keys() - known):
        return
    mention = re.compile("|".join(f"{name}=" for name in added).encode(), re.IGNORECASE)
    statements: list[Statement] = [database.saving(_SETTING, known | added)]
    for number, stored in database.read(_SUBMISSIONS):
        is_named = isinstance(stored, bytes) and mention.search(stored)
        event = unpack(stored, Event, f"job {number}") if is_named else None  # type: ignore[arg-type]
        if isinstance(event, Submitted):
            terms = as_tests(event.terms, added)
            sql = "UPDATE events SET event = ? WHERE number = ? AND seq = 0"
            statements.append((sql, (pack(replace(event, terms=terms)), number)))
    database.write_all(statements)
