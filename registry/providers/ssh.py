"""Nodes on a list of hosts, started with the user's own ssh."""

import logging
import shlex
from typing import Any

from uemfs.config.values import text
from uemfs.registry.providers import hostlist, programs
from uemfs.registry.providers.hosts import OnHosts
from uemfs.registry.providers.interface import Allocation
from uemfs.registry.providers.options import BadOption, Options, Settings

START_S = 120.0
STOP_S = 30.0

# They follow the user's options, since ssh obeys the first value that it is given.
_UNATTENDED = ("-T", "-oBatchMode=yes", "-oConnectTimeout=10")
_MARK = "uemfs-node-"  # in the directory's name; a login script may print other things

log = logging.getLogger(__name__)


class Ssh(OnHosts):
    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__(settings, options)
        self._options = options.words("options")
        options.take("hosts", self._use_list, None)
        options.refuse_the_rest()  # first, since a misspelt key explains a missing one
        if not self.hosts:
            raise BadOption("", 'it needs `hosts`, like "n[01-16]"')

    def start(self, allocation: Allocation, papers: bytes) -> str:
        printed = self._run(allocation, ["--provided", "--detach"], papers, START_S)
        return next((line.strip() for line in printed.splitlines() if _MARK in line), "")

    def stop(self, allocation: Allocation) -> None:
        """A host that is out of reach is not waited for: its daemon ends once it is alone."""
        try:
            if allocation.handle:
                self._run(allocation, ["--dismiss", allocation.handle], b"", STOP_S)
        except OSError as error:
            log.warning("%s is left to end by itself: %s", allocation.name, error.strerror)

    def _use_list(self, value: Any) -> None:
        entries = value if isinstance(value, list) else [value]
        self.use(hostlist.expand(" ".join(map(text, entries))))

    def _run(self, allocation: Allocation, words: list[str], data: bytes, timeout_s: float) -> str:
        host = allocation.offer.host
        # A leading ~/ is left for the host's shell, which knows the home there.
        command = " ".join(
            f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)
            for word in (*self.settings.uem, "node", *words)
        )
        return programs.run(
            ["ssh", *self._options, *_UNATTENDED, "--", host, command],
            data,
            title=f"ssh {host}",
            cwd=self.settings.directory,
            timeout_s=timeout_s,
        )
