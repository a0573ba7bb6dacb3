"""To the top registry of a site, about the room that it holds for jobs with a `deadline=`."""

import math

import msgspec

from uemfs.model.query import Terms
from uemfs.peer.requests import Request


class SiteAnswer(msgspec.Struct, frozen=True):
    """When a site can run a job. The times count from the answer."""

    site: str
    is_in_time: bool = False
    start_s: float = math.inf
    end_s: float = math.inf
    why: str = ""  # if it can name no time


class Book(Request[SiteAnswer]):
    """Hold room here or at a peer. Failing that, answer with the site that would end it first.

    It replaces the job's booking at the site that accepts it. Its `Place` then goes to that site.
    """

    tag = "Book"
    job: str
    terms: Terms
    age_s: float
    begin_s: float
    deadline_s: float
    alone: bool = False  # ask no peer
    is_trial: bool = False  # hold nothing


class KeepBooking(Request[None]):
    """Answered once the booking is gone. One that nobody keeps in this way is dropped."""

    tag = "KeepBooking"
    job: str


class Unbook(Request[None]):
    tag = "Unbook"
    job: str
