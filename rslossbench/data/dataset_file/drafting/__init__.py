"""Detects the sources in a directory tree and drafts their dataset file, for `data init`."""
