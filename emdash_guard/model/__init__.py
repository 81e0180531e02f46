"""Checkpoints, loading, layout, chat templates and the decode loop."""
