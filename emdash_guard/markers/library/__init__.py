"""The built-in markers of wording. docs/markers.md defines each."""

from dataclasses import replace

from emdash_guard.markers.library import framing, signs, stock
from emdash_guard.markers.library.contrasts import find_contrasts
from emdash_guard.markers.library.triads import find_triads
from emdash_guard.markers.marker import Marker, custom_marker

_ENGLISH_ONLY = (
    custom_marker("stock_words", words=stock.WORDS, inflect=True, check=False),
    custom_marker("stock_phrases", words=stock.PHRASES, check=False),
    Marker("not_x_but_y", find_contrasts, find_contrasts),
    Marker("triad", find_triads, find_triads),
    custom_marker("opener", pattern=framing.OPENERS, at="opening", check=False),
    custom_marker("closing_offer", pattern=framing.CLOSING_OFFERS, at="ending", check=False),
)
LIBRARY = (
    *(replace(marker, english_only=True) for marker in _ENGLISH_ONLY),
    Marker("emoji", signs.find_emoji, signs.find_emoji),
    Marker("numbered", signs.find_numbered, signs.find_numbered),
)
