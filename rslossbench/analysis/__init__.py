"""Aggregates run records into ranked rows."""
