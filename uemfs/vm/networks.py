"""The networks that a domain file names, which were another host's and may not be here."""

import socket

from uemfs.vm.spec import Card, VmSpec


def unplug_missing(machine: VmSpec) -> list[str]:
    """Unplugs the cards whose network is missing, and says so. Raises ValueError.

    NAT does not stand in, since the network may have been isolated on purpose.
    """
    notes = []
    for card in machine.cards:
        if cause := _why_missing(card):
            if machine.is_net_chosen or not (machine.kernel or machine.disks):
                raise ValueError(f"{cause}; net=user gives the guest NAT")
            card.net = "none"
            notes.append(f"{cause}, so its card is unplugged; choose net=user or net=bridge:NAME")
    return notes


def _why_missing(card: Card) -> str:
    if card.foreign_net:
        return f"{card.foreign_net} is one that only libvirt has"
    bridge = card.net.partition(":")[2]
    is_missing = bridge and bridge not in dict(socket.if_nameindex()).values()
    return f"this node has no bridge {bridge!r}" if is_missing else ""
