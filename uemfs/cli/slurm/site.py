"""The cluster in Slurm's terms: plain numbers for ids, and partitions."""

import errno
import os
import re
from functools import cached_property

from uemfs.client.address import find
from uemfs.client.job import Job
from uemfs.client.search import infos
from uemfs.client.session import Session
from uemfs.client.text import parse_info
from uemfs.model.names import SLURM_ALLOCATION, is_job_id, split_element

DEFAULT_PARTITION = "main"  # every node, with no named queue asked for
UNENDED = "state=new,queued,running,stopped"

Info = dict[str, str]


class SlurmSite:
    def __init__(self, address: str | None = None) -> None:
        self.session = Session(find(address))

    @cached_property
    def policy(self) -> Info:
        return parse_info(self.session.read_file("policy/info"))

    @cached_property
    def top(self) -> str:
        return self.policy["queue_owner"]

    @cached_property
    def nodes(self) -> list[Info]:
        return infos(self.session, "kind=node")

    @cached_property
    def user(self) -> str:
        return self.session.read_file("user").decode().strip()

    @property
    def has_providers(self) -> bool:
        return any(key.startswith("provider.") for key in self.policy)

    @property
    def queues(self) -> list[str]:
        return [it for it in self.policy.get("queues", "").split(",") if it]

    @property
    def node_partitions(self) -> list[str]:
        """Those that nodes name in a tag `partition`."""
        return sorted({name for node in self.nodes for name in partitions_of(node)})

    def queue_limit_s(self, name: str) -> float:
        """0 if it has none."""
        found = re.search(r"nodes, ([\d.]+)s", self.policy[f"queue.{name}"])
        return float(found[1]) if found else 0

    def tree_id(self, text: str) -> str:
        """Of `12` or `12_7`. A job whose home is not the top goes by its whole id."""
        if re.fullmatch(r"[0-9]{1,18}(_[0-9]{1,10})?", text):
            return f"{self.top}.{'_'.join(str(int(it)) for it in text.split('_'))}"
        if is_job_id(split_element(text)[0]) and not text.partition(".")[0].isdigit():
            return text.lower()
        raise OSError(errno.EINVAL, f"Invalid job id {text}")

    def slurm_id(self, job_id: str) -> str:
        home, _, number = job_id.rpartition(".")
        return number if home == self.top else job_id

    def job(self, text: str) -> Job:
        return Job(self.session, self.tree_id(text))

    def jobs(self, *terms: str) -> list[Info]:
        return infos(self.session, "kind=job", *terms)


def partitions_of(node: Info) -> list[str]:
    return [it for it in node.get("partition", "").lower().split(",") if it]


def own_allocation() -> str:
    """The job that this process is in. Empty in a real Slurm's job, which sets only the number."""
    job = os.environ.get(SLURM_ALLOCATION, "")
    return job if job and job.rpartition(".")[2] == os.environ.get("SLURM_JOB_ID") else ""
