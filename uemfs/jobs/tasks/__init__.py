"""A task list at its home: the list, who has drawn which tasks, and what came of them."""
