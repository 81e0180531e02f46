"""The built-in markers, and finding a marker by its name."""

import unicodedata
from collections.abc import Mapping
from types import MappingProxyType

from emdash_guard.errors import InputError, SteeringError, did_you_mean
from emdash_guard.markers.library import LIBRARY
from emdash_guard.markers.marker import Marker, custom_marker
from emdash_guard.markers.punctuation import PUNCTUATION

BUILT_IN: Mapping[str, Marker] = MappingProxyType(
    {one.name: one for one in (*PUNCTUATION, *LIBRARY)}
)
RESERVED = frozenset(one.name for one in PUNCTUATION)
"""The names that users cannot define. Their own definition of any other wins."""
EXPECTED_MARKERS = tuple(one.name for one in PUNCTUATION if set(map(len, one.spellings)) == {1})
"""The markers that are single characters, so that a token's probability is theirs."""
ANY_TOKEN = "any_token"
"""The contrast of a marker that is no punctuation mark: whatever else was written."""


def with_built_in(own: Mapping[str, Marker]) -> dict[str, Marker]:
    """Every marker by name: the built-in ones, then the user's."""
    return {name: one for name, one in BUILT_IN.items() if name not in own} | dict(own)


def find_marker(name: str, markers: Mapping[str, Marker] = BUILT_IN) -> Marker:
    if name not in markers:
        raise InputError(f"there is no marker '{name}'. {did_you_mean(name, markers)}")
    return markers[name]


def circuit_marker(name: str, own: Mapping[str, Marker]) -> Marker:
    """What a circuit can remove: any marker, or a punctuation mark that has none."""
    known = with_built_in(own)
    return token_marker(name) if _is_sign(name) and name not in known else find_marker(name, known)


def usual_contrast(marker: Marker) -> str:
    return "comma" if marker.spellings and "," not in marker.spellings else ANY_TOKEN


def token_marker(name: str) -> Marker:
    """A built-in marker that tokens spell, `comma`, or punctuation."""
    spelt = {name: one for name, one in BUILT_IN.items() if one.spellings}
    if name in spelt:
        return spelt[name]
    if not _is_sign(name):
        fix = did_you_mean(name, [*spelt, "comma"])
        raise SteeringError(f"'{name}' is not a punctuation mark that tokens spell. {fix}")
    spellings = (",", "，", "、") if name == "comma" else (name,)
    find = custom_marker(name, words=spellings, check=False).in_prose
    return Marker(name, find, find, spellings=spellings)


def _is_sign(name: str) -> bool:
    return name == "comma" or (bool(name) and all(unicodedata.category(c)[0] in "PS" for c in name))
