"""Reads a suite file, executes its runs and compares its methods."""
