"""The verbs of `ctl` files: a table for each kind of ctl, with the handlers."""
