"""Figures of imagery, labels, predictions and scores."""
