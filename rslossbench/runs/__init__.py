"""Plans and executes a grid of runs."""
