"""What `uem nodes` says of certificates that have expired, or soon will."""

import sys
import time
from collections.abc import Iterable

from uemfs.cli.streams import printable
from uemfs.client.cluster import Cluster
from uemfs.client.search import infos, partly
from uemfs.model.expiry import EXPIRES, WARNING_S

Info = dict[str, str]


def expiry_tag(server: Info) -> str:
    """Empty if there is time. The certificates of provided nodes are renewed for them."""
    left_s = float(server.get(EXPIRES) or "inf") - time.time()
    if left_s > WARNING_S or {"provider", "allocation"} <= server.keys():
        return ""
    day = time.strftime("%Y-%m-%d", time.gmtime(float(server[EXPIRES])))
    return f"certificate_{'expires' if left_s > 0 else 'expired'}={day}"


def warn_of_expiry(cluster: Cluster, nodes: Iterable[Info]) -> None:
    """Registries have no rows, so each gets a line."""
    for registry in partly(lambda: infos(cluster._session, "kind=registry"))[0]:
        if tag := expiry_tag(registry):
            name, when = printable(registry["name"]), tag.partition("_")[2].replace("=", " on ")
            _warn(f"the certificate of the registry {name} {when}", f"registry {name}")
    if count := sum(bool(expiry_tag(node)) for node in nodes):
        _warn(f"the certificates of {count} of the nodes have expired or soon will", "node NAME")


def _warn(fact: str, holder: str) -> None:
    print(f"uem nodes: {fact}; renew with `uem cert {holder} --renew`", file=sys.stderr)
