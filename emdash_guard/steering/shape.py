"""Moved to model/shape.py and model/layout.py."""

from typing import Any

from emdash_guard.model.shape import ModelShape, Neuron

__all__ = ["ModelShape", "Neuron", "shape_of"]


def shape_of(config: Any) -> ModelShape:
    from emdash_guard.model import layout

    return layout.shape_of(config)
