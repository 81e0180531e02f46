"""Ways to turn requests into responses."""
