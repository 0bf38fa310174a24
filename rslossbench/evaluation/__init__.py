"""Computes scores from predictions."""
