"""Open `clone` files, which create jobs and keep them alive: the client's side and the home's."""
