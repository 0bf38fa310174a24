"""Utilities that have no knowledge of the domain."""
