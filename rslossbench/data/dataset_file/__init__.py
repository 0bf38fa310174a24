"""The TOML dataset file: its schema, its loader, and the generator behind `data init`."""
