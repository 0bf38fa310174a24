"""The run directory format."""
