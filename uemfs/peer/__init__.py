"""Between daemons: typed messages, links, certificates and Zeroconf."""
