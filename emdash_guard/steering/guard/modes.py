"""The guard's modes. Kept apart so that checking an option imports nothing heavy."""

MODES = ("ban", "redirect")
DEFAULT_MODE = "ban"
RULES = 3
"""Raise it with any change to what is stopped, so that cached answers are written anew."""
