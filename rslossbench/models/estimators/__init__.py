"""Models that implement their own `fit`, and do not use the trainer."""
