"""The end of a server's certificate, as its `info` shows it."""

EXPIRES = "certificate_expires"  # a Unix time
WARNING_S = 30 * 86400  # before that
