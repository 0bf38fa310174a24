"""The comparisons on held-out blocks that select the default methods for a single scene."""
