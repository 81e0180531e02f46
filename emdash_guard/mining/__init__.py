"""Finding a circuit, measuring it, and exporting it."""
