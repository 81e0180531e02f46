"""The guard's modes. Kept apart so that checking an option imports nothing heavy."""

MODES = ("ban", "redirect")
DEFAULT_MODE = "ban"
