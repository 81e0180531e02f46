"""Replaying one checkpoint's decisions through others of its family."""
