"""The messages between daemons, by who answers them. New fields must have defaults."""

PROTOCOL = 1
