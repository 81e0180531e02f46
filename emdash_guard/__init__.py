"""Gate, steer and inspect the style habits of language models."""

__version__ = "0.1.0"
