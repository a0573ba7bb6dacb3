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

# Open MPI 5 has another runtime than 4, with other names for the same settings.
mpirun=${MPIRUN:-mpirun}
version=$("$mpirun" --version)
case $version in
    *") "[1-4].*) mca=--mca runtime=orte plm=rsh unresolved=if_base_do_not_resolve ;;
    *"Open MPI"*) mca=--prtemca runtime=prte plm=ssh unresolved=prte_do_not_resolve ;;
    *) echo "$mpirun is not Open MPI's; set MPIRUN, or use uem run --mpi for MPICH" >&2; exit 2 ;;
esac

exec 3<> "$UEM_ROOT/wait/$1/clone" # the allocation lasts as long as this script
shift
OPENMPI_JOB=$(cat <&3)
export OPENMPI_JOB
key() { sed -n "s/^$1=//p" "$UEM_ROOT/proc/$OPENMPI_JOB/info"; }

# The prefix keeps mpirun from taking a node for its own host, and starting ranks outside the job.
hosts=$(key nodes | sed -E "s/[^,]+/uem-&:$(key cpus)/g")

# Open MPI names shared memory after the host, so nodes on one host would use each other's.
if uem run --now --on "in=$OPENMPI_JOB/num=$(key num)" uname -n < /dev/null | sort | uniq -d | grep -q .
then
    export OMPI_MCA_btl=${OMPI_MCA_btl-^sm,vader} OMPI_MCA_coll=${OMPI_MCA_coll-^han,sm}
    export PMIX_MCA_gds=${PMIX_MCA_gds-hash}
fi

# Without `ras`, mpirun would use the hosts of a batch job that this script runs in.
"$mpirun" --host "$hosts" --bind-to none --leave-session-attached \
    $mca plm $plm $mca plm_${plm}_agent "$(realpath "$0")" $mca plm_${plm}_no_tree_spawn 1 \
    $mca ${runtime}_keep_fqdn_hostnames 1 $mca $unresolved 1 \
    $mca ras ^slurm,tm,pbs,lsf,gridengine "$@"
