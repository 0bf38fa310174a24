"""Recovers the relative positions of overlapping images from their pixels."""
