/* floor TASKS LOOPS SLOTS quiet|timed PROGRAM [ARG...]
 *
 * The least that one process for each task can cost: LOOPS processes share the tasks, and each
 * keeps SLOTS of them running with nothing but posix_spawn and wait.
 * `timed` prints when each task started and ended.
 */
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

extern char **environ;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int loop(long tasks, long slots, int timed, char **command)
{
    pid_t *pids = calloc(slots, sizeof *pids);
    double *starts = calloc(slots, sizeof *starts);
    long running = 0;

    while (tasks || running) {
        if (tasks && running < slots) {
            starts[running] = timed ? now() : 0;
            if (posix_spawn(&pids[running++], command[0], NULL, NULL, command, environ))
                return 1;
            tasks--;
            continue;
        }
        int status;
        pid_t ended = wait(&status);
        if (ended < 0 || status)
            return 1;
        long slot = 0;
        while (pids[slot] != ended)
            slot++;
        if (timed)
            dprintf(STDOUT_FILENO, "%.6f %.6f\n", starts[slot], now());
        pids[slot] = pids[--running];
        starts[slot] = starts[running];
    }
    return 0;
}

int main(int argc, char **argv)
{
    if (argc < 6)
        return 2;
    long tasks = atol(argv[1]), loops = atol(argv[2]), slots = atol(argv[3]);
    int timed = !strcmp(argv[4], "timed"), failed = 0, status;

    for (long number = 0; number < loops; number++) {
        pid_t pid = fork();
        if (pid == 0)
            _exit(loop((tasks + number) / loops, slots, timed, argv + 5));
        failed |= pid < 0;
    }
    while (wait(&status) > 0)
        failed |= status != 0;
    return failed;
}
