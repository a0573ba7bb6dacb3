"""Jobs under random faults, and checks of what became of them."""
