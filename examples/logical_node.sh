#!/bin/sh
# The commands of a provider whose "machines" are more daemons on this host. For a cloud or a
# hypervisor, create the machine first, and run the same command there with the same input.
set -eu
case ${1-} in
start) eval "exec $UEM_DAEMON --provided --detach" ;; # what it prints becomes UEM_HANDLE
stop) [ -z "$UEM_HANDLE" ] || eval "exec $UEM_DAEMON --dismiss \"\$UEM_HANDLE\"" ;;
*) echo "usage: $0 start|stop, from a provider; see logical_node.toml" >&2 && exit 2 ;;
esac
