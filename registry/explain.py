"""The `why` file: how many nodes each term rules out, and which is short."""

import difflib
import time
from collections import Counter
from collections.abc import Iterator

from uemfs.model.query import Query
from uemfs.model.record import MAXJOBS, ServerRecord
from uemfs.model.resources import Want, want_of
from uemfs.model.term_table import term_for
from uemfs.model.terms import WordTerm
from uemfs.model.units import format_count, format_size
from uemfs.peer.messages.registry import Sense
from uemfs.registry.index import Index
from uemfs.registry.matching import could_match, could_serve, servers_for
from uemfs.registry.nodes import room
from uemfs.registry.nodes.bitmaps import Bitmap
from uemfs.registry.nodes.table import NodeTable

_Test = tuple[str, Bitmap]  # what is said of it, and the nodes that pass


def explain(index: Index, query: Query, sense: Sense, user: str) -> str:
    """One line a term, and last the verdict."""
    table = index.nodes
    if sense == "search":
        tests = [(it.text, table.matching(it)) for it in query.searches]
        verdict = f"matching now: {_count(sum(1 for _ in servers_for(index, query, sense, user)))}"
    else:
        tests = list(_tests(table, query, user))
        verdict = never(index, query, user) or not_now(index, query, want_of(query, user))
    lines = [
        f"{text} rules out {len(table) - passing.bit_count()} of {_count(len(table))}"
        for text, passing in tests
    ]
    return "".join(f"{line}\n" for line in (*lines, verdict))


def never(index: Index, query: Query, user: str) -> str:
    """Why the known nodes could not serve the query even when idle; empty if they could."""
    table = index.nodes
    if not table:
        return "no node has joined yet"
    if len(table) < query.num:
        return f"num={query.num} is short: the cluster has {_count(len(table))}"
    left = table.all
    for text, passing in _tests(table, query, user):
        before, left = left, left & passing
        if left != before and (count := left.bit_count()) < query.num:
            leaves = f"it leaves {count} of {_count(before.bit_count())}, {_needed(query)}"
            return f"{text} is short: {leaves}{'' if left else _hint(index, query, text, user)}"
    return ""


def not_now(index: Index, query: Query, want: Want) -> str:
    table, now, obstacles = index.nodes, time.monotonic(), Counter[str]()
    left = could_serve(index, query, want)

    def keep(passing: Bitmap, otherwise: str) -> None:
        nonlocal left
        if failing := left ^ (left := left & passing):
            obstacles[otherwise] += failing.bit_count()

    def look_at(unusual: Bitmap) -> None:
        nonlocal left
        for node in table.records(left & unusual):
            obstacles[node.obstacle(want, now, table.pending.taken(node, want.inside))] += 1
        left ^= left & unusual

    for term in query.filters:
        keep(table.matching(term), f"not {term.text}")
    look_at(left if want.inside else table.where(room.PARTITIONED))
    look_at(table.bitmap(table.pending.by_node))
    up = table.where(room.UP)
    for state in ("down", "drained", "draining") if left & up != left else ():
        keep(table.all ^ table.where(room.in_state(state)), state)
    look_at(table.all ^ up)
    keep(room.outlasting(table, want, now), "ending before its limit")
    for counter, enough in room.by_counter(table, want, left, not want.spot):
        keep(enough, "at its maxjobs" if counter == MAXJOBS else f"short of free {counter}")
    look_at(table.where(room.HELD))
    verdict = f"free now: {_count(obstacles.pop('', 0) + left.bit_count())}, {_needed(query)}"
    return "; ".join([verdict, *(f"{count} {why}" for why, count in obstacles.most_common(5))])


def _hint(index: Index, query: Query, text: str, user: str) -> str:
    """A term that rules out all nodes is often a mistake, which waiting will not fix."""
    if text == f"in={query.inside}":
        return f" ({query.inside} must be a job of yours that holds those nodes now)"
    if text == f"the user {user}":
        return (
            f" (submit it as another user, or have {user} named in the --users of the nodes'"
            " certificates; a daemon that is not root's serves only its own user)"
        )
    table = index.nodes
    term = next((it for it in query.filters if it.text == text), None)
    if term is None or (index.values(term.key) and table.where(room.has_tag(term.key))):
        return ""
    if meant := term_for(term.key):
        return f" (no node has a tag {term.key!r}; did you mean {meant}?)"
    if isinstance(term, WordTerm):
        return ""
    key, known = term.key, [*next(table.records(1)).info, "num", "time", "after", "queue"]
    guesses = difflib.get_close_matches(key, known, 1)
    return f" (no node has a tag {key!r}{f'; did you mean {guesses[0]}=?' if guesses else ''})"


def _tests(table: NodeTable, query: Query, user: str) -> Iterator[_Test]:
    for term in query.filters:
        yield term.text, could_match(table, term)
    if outer := query.inside:
        yield f"in={outer}", table.passing(lambda it: _owns(it, outer, user), table.granting(outer))
    for counter, amount in query.amounts.items():
        text = f"{counter}={format_size(amount) if counter == 'mem' else amount}"
        yield text, room.large_enough(table, counter, amount, outer)
    if query.time_s:
        limit = next(it for it in query.terms if it.lower().startswith("time="))
        yield limit, room.outlasting(table, want_of(query, user), time.monotonic())
    yield f"the user {user}", room.serving(table, user) if user else table.all


def _owns(node: ServerRecord, job: str, user: str) -> bool:
    return node.grants[job].user == user


def _needed(query: Query) -> str:
    return f"and {query.num} {'is' if query.num == 1 else 'are'} needed"


def _count(nodes: int) -> str:
    return format_count(nodes, "node")
