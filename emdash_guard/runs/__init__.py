"""The generation cache and run records."""
