"""Arrays: one job that stands for many alike ones, which are made as their turn nears."""
