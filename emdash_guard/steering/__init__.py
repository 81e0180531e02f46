"""Changing what a model writes: edits to its neurons, the circuit file, and the guard."""
