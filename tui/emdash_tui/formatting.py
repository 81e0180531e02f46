"""How numbers and a model's text are written and coloured on the screen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

from rich.style import Style
from textual.color import Color
from textual.theme import Theme

from emdash_guard.dial.inspection import NEAR_MISS, HabitReading, InspectedPassage, Setup, Token
from emdash_guard.errors import SteeringError
from emdash_guard.markers.built_in import ANY_TOKEN, token_marker
from emdash_guard.report.blocks import printable
from emdash_guard.steering.steering import Steering

NEWLINE = "↵"
ANY_MARK = "●"


@cache
def symbol(marker: str) -> str:
    if signs := _signs(marker):
        return printable(signs[0])
    return "other" if marker == ANY_TOKEN else ANY_MARK


def noun(marker: str) -> str:
    if not _signs(marker):
        return "mark"
    return "dash" if marker.endswith("dash") else one_line(marker.replace("_", " "))


def _signs(marker: str) -> tuple[str, ...]:
    try:
        return token_marker(marker).spellings
    except SteeringError:  # a word or a construction
        return ()


def one_line(text: str) -> str:
    return printable(text).replace("\n", NEWLINE).replace("\t", "⇥")


def spelled(label: str) -> str:
    """A token's label, with its spaces made visible."""
    return one_line(label).replace(" ", "·")


def percent(probability: float) -> str:
    """A percentage. It shows as 0% or 100% only if it is within 0.05 points of that."""
    decimals = 1 if 0.0005 <= probability < 0.0995 or 0.99 < probability < 0.9995 else 0
    return f"{probability:.{decimals}%}"


def figure(value: float) -> str:
    """A signed number in about five characters."""
    decimals = 2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0
    return f"{value:+z.{decimals}f}"


def described(steering: Steering) -> list[str]:
    parts = [
        f"{len(steering.edit.clamps)} muted" if steering.edit.clamps else "",
        f"{len(steering.edit.scales)} scaled" if steering.edit.scales else "",
        f"guard {steering.guard}" if steering.guard else "",
    ]
    return [part for part in parts if part]


# The two themes, and the colour that each reading gets.

DARK = Theme(
    "emdash-dark",
    primary="#7aa2f7",
    secondary="#bb9af7",
    accent="#ffb454",
    error="#ff6b6b",
    foreground="#d8dee9",
    background="#12151c",
    surface="#1b202b",
    panel="#252c3b",
)
LIGHT = Theme(
    "emdash-light",
    primary="#2f5fc4",
    secondary="#7c4dcc",
    accent="#a35f00",
    error="#cc2f3c",
    foreground="#242933",
    background="#fbfaf7",
    surface="#f0eee8",
    panel="#e4e1d8",
    dark=False,
)
_HUES = {
    True: ("#4fb3d9", "#ffb454", "#ff6b6b", "#bb9af7"),
    False: ("#16749b", "#b36b00", "#cc2f3c", "#7c4dcc"),
}
_SHADES = 8


@dataclass(frozen=True)
class Scale:
    """What tokens are coloured by, and the two values at which their colour changes."""

    kind: Literal["dial", "probability", "neuron"]
    name: str
    low: float
    high: float
    top: float
    calibrated: bool = False
    """True if `low` and `high` are the circuit's measured thresholds, not arbitrary steps."""

    def value(self, token: Token) -> float:
        if self.kind == "neuron":
            return abs(token.activations.get(self.name, 0.0))
        return token.p_mark if self.kind == "probability" else token.dial or 0.0

    def starts_mark(self, token: Token) -> bool:
        return token.wrote == "mark"

    def near_miss(self, token: Token) -> bool:
        return token.near_miss

    def zone(self, value: float) -> int:
        """0 for a value below `low`, 2 for one above `high`, and 1 between them."""
        return (value >= self.low) + (value > self.high)


MODELS = ("base", "adapter")


@dataclass(frozen=True)
class HabitScale(Scale):
    """A habit's probability. Of several habits, or both models, it takes the highest."""

    habit: str | None = None
    """None stands for every habit."""
    model: str | None = None

    @classmethod
    def of(cls, habit: str | None) -> "HabitScale":
        return cls("probability", "", NEAR_MISS, 0.5, 1.0, habit=habit)

    def value(self, token: Token) -> float:
        models = [self.model] if self.model else MODELS
        found = (getattr(one, model) for one in self._readings(token) for model in models)
        return max(found, default=0.0)

    def in_mark(self, token: Token) -> bool:
        return any(one.in_mark for one in self._readings(token))

    def starts_mark(self, token: Token) -> bool:
        return any(one.marks for one in self._readings(token))

    def near_miss(self, token: Token) -> bool:
        return self.value(token) >= NEAR_MISS and not self.in_mark(token)

    def _readings(self, token: Token) -> list[HabitReading]:
        return [one for name, one in token.habits.items() if self.habit in (None, name)]


def dial_scale(setup: Setup) -> Scale:
    """The dial's scale, or that of the mark's probability if there is no dial."""
    if not (setup.circuit and setup.has_dial):
        return Scale("probability", f"P({symbol(setup.marker)})", NEAR_MISS, 0.5, 1.0)
    if dial := setup.circuit.dial:
        return Scale("dial", "dial", dial.low, dial.high, max(1.5, dial.high + 0.5), True)
    return Scale("dial", "dial", 0.5, 1.0, 1.5)


def neuron_scale(name: str, passages: Sequence[InspectedPassage]) -> Scale:
    sizes = (abs(token.activations.get(name, 0.0)) for side in passages for token in side.tokens)
    top = max(sizes, default=0.0) or 1.0
    return Scale("neuron", name, top / 3, 2 * top / 3, top)


class ColourScheme:
    """The text styles that suit one background colour."""

    def __init__(self, background: Color, dark: bool) -> None:
        self._background = background
        self._heat = lru_cache(self._mix)
        self._foreground = Color.parse(str((DARK if dark else LIGHT).foreground))
        *self._zones, self._highlight = map(Color.parse, _HUES[dark])
        self.zones = [Style(color=hue.rich_color) for hue in self._zones]
        """The styles of readings below, between and above the thresholds."""
        self.cool, self.warm, self.hot = self.zones
        self.highlighted = Style(color=self._highlight.rich_color)
        self.quiet = Style(color=background.blend(self._foreground, 0.62).rich_color)
        self.faint = Style(color=background.blend(self._foreground, 0.24).rich_color)
        self.row = Style(bgcolor=background.blend(self._foreground, 0.12).rich_color)
        self.strong = Style(color=self._foreground.rich_color, bold=True)
        self.cursor = Style(color=self._foreground.rich_color, bgcolor=background.rich_color)
        self.cursor += Style(bold=True, reverse=True, underline=False)

    def of(self, scale: Scale, value: float) -> Style:
        return self.highlighted if scale.kind == "neuron" else self.zones[scale.zone(value)]

    def heat(self, scale: Scale, value: float, *, soft: bool = False) -> Style:
        """A token's style. Zones also differ in underline and weight, so colour is not needed."""
        warmth = min(1.0, max(0.0, value / scale.low)) if scale.low > 0 else 0.0
        return self._heat(scale.zone(value), round(warmth * _SHADES), scale.kind == "neuron", soft)

    def of_token(self, scale: Scale, token: Token) -> Style:
        """Beside an adapter's base, only a written mark gets the strongest colour."""
        value = scale.value(token)
        if isinstance(scale, HabitScale):
            return self.heat(scale, scale.top if scale.in_mark(token) else min(value, scale.high))
        return self.heat(scale, value, soft=scale.kind == "dial" and not token.is_choice_point)

    def _mix(self, zone: int, shade: int, highlighted: bool, soft: bool) -> Style:
        hue, background = self._highlight if highlighted else self._zones[zone], self._background
        if zone == 2 and not soft:
            return Style(
                color=background.rich_color, bgcolor=hue.rich_color, bold=True, underline=True
            )
        tint = 0.24 * shade / _SHADES if not zone else 0.08 + 0.1 * zone if soft else 0.5
        return Style(
            bgcolor=background.blend(hue, tint).rich_color, bold=zone == 2, underline=zone > 0
        )


@lru_cache
def colour_scheme(background: Color, dark: bool) -> ColourScheme:
    return ColourScheme(background, dark)
