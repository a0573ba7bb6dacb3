#!/bin/bash
# Run an Open MPI program with one rank on each CPU of a new allocation:
#
#     examples/openmpi.sh num=2/cpus=2 ./program ARG...
#
# mpirun starts its own daemon on each node, by calling this script in place of ssh.
set -eu

if [ -n "${OPENMPI_JOB-}" ]; then
    node=${1#uem-}
    shift
    exec uem run --now --on "in=$OPENMPI_JOB/name=$node/cpus=all" sh -c "$*" < /dev/null
fi

: "${2:?usage: openmpi.sh TERMS PROGRAM ARG...}" "${UEM_ROOT:?is not set; mount the cluster}"
exec 3<> "$UEM_ROOT/wait/$1/clone" # the allocation lasts as long as this script
shift
OPENMPI_JOB=$(cat <&3)
export OPENMPI_JOB
key() { sed -n "s/^$1=//p" "$UEM_ROOT/proc/$OPENMPI_JOB/info"; }

# The prefix keeps mpirun from taking a node for its own host, and starting ranks outside the job.
hosts=$(key nodes | sed -E "s/[^,]+/uem-&:$(key cpus)/g")
"${MPIRUN:-mpirun}" --host "$hosts" --bind-to none --leave-session-attached \
    --mca plm rsh --mca plm_rsh_agent "$(realpath "$0")" --mca plm_rsh_no_tree_spawn 1 \
    --mca orte_keep_fqdn_hostnames 1 --mca if_base_do_not_resolve 1 "$@"
