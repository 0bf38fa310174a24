"""Raster and vector readers. They read by window, and import their libraries on first use."""
