"""The `uem` command. Each subcommand's module is imported only when it is used."""

import os
import sys
from importlib import import_module

# name: (module, summary). The module has a function of that name, which takes the
# arguments and returns the exit status.
COMMANDS = {
    "up": ("cluster", "start a cluster on this machine"),
    "down": ("cluster", "stop that cluster"),
    "run": ("run", "run a command on the cluster as if it ran here"),
    "submit": ("batch", "queue a command and print its job id"),
    "status": ("batch", "show the state of a job"),
    "wait": ("batch", "wait for jobs to end"),
    "logs": ("batch", "print a job's output"),
    "kill": ("batch", "end jobs"),
    "ps": ("listings", "list jobs"),
    "nodes": ("listings", "list nodes"),
    "ls": ("files", "list a directory of the tree"),
    "cat": ("files", "print a file of the tree"),
    "write": ("files", "write to a file of the tree"),
    "mount": ("mount", "show the tree through FUSE"),
    "node": ("daemons", "run a node daemon"),
    "registry": ("daemons", "run a registry daemon"),
    "cert": ("cert", "make and revoke certificates"),
    "simulate": ("simulate", "replay a workload log under a queue discipline"),
    "tune": ("tune", "search for a discipline's best parameters"),
}


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    module = import_module(f"uemfs.cli.{COMMANDS[name][0]}")
    try:
        return int(getattr(module, name)(arguments))
    except OSError as error:
        print(f"uem {name}: {error.strerror or os.strerror(error.errno or 0)}", file=sys.stderr)
        return 1
