"""Commands that set a cluster up: daemons, certificates and mounts."""
