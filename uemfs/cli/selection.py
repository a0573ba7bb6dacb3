"""Operands that name jobs, by their ids or by terms."""

from collections.abc import Sequence

from uemfs.client.sets import check_terms
from uemfs.client.text import join
from uemfs.model.names import is_job_id, split_element

SELECTION_HELP = {
    "JOB": "an id, or `self` in a job; or terms with = or ~, which must all hold, and match only"
    " your own jobs unless one is user="
}


def is_id(word: str) -> bool:
    return word == "self" or is_job_id(split_element(word)[0])


def select(words: Sequence[str]) -> tuple[list[str], str]:
    """The ids, and the terms as one path. A bad word is refused before any job is touched."""
    terms = [word for word in words if not is_id(word)]
    for term in terms:
        check_terms(term)
    return list(filter(is_id, words)), join(*terms)
