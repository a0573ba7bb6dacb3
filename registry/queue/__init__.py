"""Jobs that wait for room, the discipline that orders them, and the holds that it promises."""
