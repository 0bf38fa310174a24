"""Resolves names to components."""
