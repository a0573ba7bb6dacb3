"""Where a server listens."""

import errno

_MAX_PORT = 65535


def parse(address: str) -> str | tuple[str, int]:
    """A socket's path (anything with a slash), or the parts of HOST:PORT or [V6]:PORT."""
    if "/" in address:
        return address
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if bracketed:
        host = host[1:-1]
    host_is_whole = host and (bracketed or ":" not in host)
    port_is_number = port.isascii() and port.isdigit() and len(port) <= len(str(_MAX_PORT))
    if not (host_is_whole and port_is_number and int(port) <= _MAX_PORT):
        raise OSError(
            errno.EINVAL,
            f"{address!r} is not an address: give HOST:PORT, [IPV6]:PORT,"
            " or a socket's path with a slash in it",
        )
    return host, int(port)
