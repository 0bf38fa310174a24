"""The optimization loop, and the device code that it needs."""
