"""The public functions, by command. Each delegates to a lower layer, which it imports on first use."""
