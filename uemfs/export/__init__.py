"""`export` and `stage`: a job sees files of its caller's machine, at their own paths.

Each subpackage runs in a different place:

caller/     beside the client: the export server, which answers requests for the files
relay/      in the daemons: `loans/` and the verb `borrow`, which lead requests to that server
node/       in a node's daemon: fetches staged files before a member starts
namespace/  in a member's shepherd: mounts the files in a namespace of the member's own
fuse/       in a process beside the shepherd: an export mount, which turns FUSE into 9P
cwd/        in a node's daemon, and a process of the job's owner: the reverse, `proc/ID/RANK/cwd/`

The modules here are what they share. Paths, verbs and stored or sent fields call an export a loan.
"""
