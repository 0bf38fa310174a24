"""The dataset specification, and its decoding into scenes."""
