"""The guard: it keeps dashes, and listed words, out of prose."""
