"""A task list at its home: the list, which worker has which tasks, and their results."""
