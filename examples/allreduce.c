/* Each rank says where it runs, and what the sum of (rank + 1) over all ranks is.
 *
 *     mpicc.mpich -o allreduce examples/allreduce.c
 *     uem run --on num=2 --procs 2 --mpi ./allreduce
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, size, share, sum;
    const char *node = getenv("UEM_NODE");

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    share = rank + 1;
    MPI_Allreduce(&share, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d on %s: sum %d\n", rank, size, node ? node : "this host", sum);
    return MPI_Finalize();
}
