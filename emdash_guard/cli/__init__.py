"""The `emdash-guard` command."""
