"""Methods, which fit a model and predict entire scenes."""
