"""The messages between daemons, by who answers them. New fields must have defaults.

A tag or a field may keep an old word, since older daemons know it by that.
"""

PROTOCOL = 1
