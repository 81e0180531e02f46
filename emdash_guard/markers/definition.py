"""Old names, until their importers have moved to `marker` and `built_in`."""

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import Marker, custom_marker

__all__ = ["BUILT_IN", "Marker", "custom_marker", "substitutes_for"]


def substitutes_for(name: str) -> list[Marker]:
    return list(BUILT_IN[name].substitutes) if name in BUILT_IN else []
