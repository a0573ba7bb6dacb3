"""The `uem` command. dispatch.py has the table that says which module has which subcommand."""


def main() -> int:
    """Before anything is imported, let Ctrl-C end the process without a traceback."""
    import _signal  # type: ignore[import-not-found]  # built in and loaded, unlike `signal`

    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    import gc

    gc.disable()  # until the command is loaded: importing makes many objects, and little garbage
    from uemfs.cli.dispatch import run_command

    return run_command()
