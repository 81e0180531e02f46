"""Moved to model/layout.py."""

from emdash_guard.model.layout import Layout

ModelNeurons = Layout
