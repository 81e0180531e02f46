"""The guard's modes. Kept apart so that checking an option imports nothing heavy."""

MODES = ("ban", "redirect")
DEFAULT_MODE = "ban"
RULES = 2
"""Raise it with any change to what is banned, so that cached answers are written anew."""
