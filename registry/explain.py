"""The `why` file: how many nodes each term rules out, and which is short."""

import difflib
import time
from collections import Counter
from collections.abc import Callable

from uemfs.model.query import Query
from uemfs.model.record import ServerRecord
from uemfs.model.resources import Want, want_of
from uemfs.model.term_table import term_for
from uemfs.model.terms import WordTerm
from uemfs.model.units import format_count, format_size
from uemfs.peer.messages.registry import Sense
from uemfs.registry.index import Index
from uemfs.registry.matching import could_hold, servers_for

_Test = tuple[str, Callable[[ServerRecord], bool]]


def explain(index: Index, query: Query, sense: Sense, user: str) -> str:
    """One line a term, and last the verdict."""
    nodes = _nodes(index)
    lines = [
        f"{text} rules out {sum(not passes(node) for node in nodes)} of {_count(len(nodes))}"
        for text, passes in _tests(query, sense, user)
    ]
    if sense == "search":
        found = sum(1 for _ in servers_for(index, query, sense, user))
        lines.append(f"matching now: {_count(found)}")
    else:
        lines.append(never(index, query, user) or not_now(index, query, want_of(query, user)))
    return "".join(f"{line}\n" for line in lines)


def never(index: Index, query: Query, user: str) -> str:
    """Why the known nodes could not serve the query even when idle; empty if they could."""
    left = _nodes(index)
    if not left:
        return "no node has joined yet"
    for text, passes in _tests(query, "could", user):
        before, left = len(left), list(filter(passes, left))
        if len(left) < query.num <= before:
            leaves = f"it leaves {len(left)} of {_count(before)}, {_needed(query)}"
            return f"{text} is short: {leaves}{'' if left else _hint(index, query, text, user)}"
    if len(left) < query.num:
        return f"num={query.num} is short: the cluster has {_count(len(_nodes(index)))}"
    return ""


def not_now(index: Index, query: Query, want: Want) -> str:
    user, now = want.user, time.monotonic()
    obstacles = Counter(
        next((f"not {term.text}" for term in query.filters if not term.holds(node.info)), "")
        or node.obstacle(want, now)
        for node in servers_for(index, query, "could", user)
    )
    verdict = f"free now: {_count(obstacles.pop('', 0))}, {_needed(query)}"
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
    nodes = _nodes(index)
    term = next((it for it in query.filters if it.text == text), None)
    if term is None or any(term.key in node.info for node in nodes):
        return ""
    if meant := term_for(term.key):
        return f" (no node has a tag {term.key!r}; did you mean {meant}?)"
    if isinstance(term, WordTerm):
        return ""
    key, known = term.key, [*nodes[0].info, "num", "time", "after", "queue"]
    guesses = difflib.get_close_matches(key, known, 1)
    return f" (no node has a tag {key!r}{f'; did you mean {guesses[0]}=?' if guesses else ''})"


def _tests(query: Query, sense: Sense, user: str) -> list[_Test]:
    if sense == "search":
        return [(it.text, lambda node, it=it: it.holds(node.info)) for it in query.searches]  # type: ignore[misc]
    tests: list[_Test] = [
        (it.text, lambda node, it=it: could_hold(it, node))  # type: ignore[misc]
        for it in query.filters
    ]
    if query.inside:
        tests.append((f"in={query.inside}", lambda node: _owns(node, query.inside, user)))
    tests += [_amount_test(query, counter) for counter in query.amounts]
    if query.time_s:
        want, now = want_of(query, user), time.monotonic()
        limit = next(it for it in query.terms if it.lower().startswith("time="))
        tests.append((limit, lambda node: node.outlasts(want, now)))
    tests.append((f"the user {user}", lambda node: not user or node.serves(user)))
    return tests


def _amount_test(query: Query, counter: str) -> _Test:
    amount = query.amounts[counter]
    text = f"{counter}={format_size(amount) if counter == 'mem' else amount}"
    return text, lambda node: amount <= node.capacity(counter, query.inside)


def _owns(node: ServerRecord, job: str, user: str) -> bool:
    return job in node.grants and node.grants[job].user == user


def _nodes(index: Index) -> list[ServerRecord]:
    return [index.records[name] for name in index.names_of("node")]


def _needed(query: Query) -> str:
    return f"and {query.num} {'is' if query.num == 1 else 'are'} needed"


def _count(nodes: int) -> str:
    return format_count(nodes, "node")
