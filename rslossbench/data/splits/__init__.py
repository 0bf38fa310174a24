"""Assigns data to the train, val and test splits."""
