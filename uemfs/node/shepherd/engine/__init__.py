"""The task engine: the program of a member that runs a task list.

Its shepherd forks it, already as the user. A dispatcher reads lines from the job's home on standard
input, and one worker for each slot starts the tasks. A task's output is written in one piece, and
then a report of it goes to a third stream, so the sizes in the reports locate all output.

From the home:  `TASK COMMAND`, or `recall COUNT` for tasks that have not started
Reports, one JSON array a line:
    ["ready", slots]
    ["ran", task, status, started, seconds, stdout bytes, stderr bytes, interrupted,
        reason if the status does not say all, CPU seconds, peak memory]
    ["returned", task] for each task that a recall found, and then ["recalled"]

A home may meet the engines of an earlier release, so add to these, and change nothing.
"""
