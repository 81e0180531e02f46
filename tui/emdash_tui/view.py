"""What the user is looking at: an inspection, the token under the cursor, and a neuron."""

from collections.abc import Sequence

from emdash_guard.dial.inspection import (
    Contribution,
    InspectedPassage,
    Inspection,
    Token,
    contributions,
)
from emdash_guard.steering.steering import UNSTEERED, Steering
from emdash_tui.formatting import HabitScale, Scale, dial_scale, neuron_scale


class View:
    def __init__(self) -> None:
        self.inspection: Inspection | None = None
        self.on_before = False
        """Whether the cursor is in the earlier of two responses."""
        self.highlighted = False
        """Whether tokens are coloured by the picked neuron."""
        self.origin = ""
        """Where the text is from, when the model did not write it here."""
        self.habit: str | None = None
        """The habit that is shown for an adapter beside its base. None stands for all of them."""
        self._position: int | None = None
        self._picked: str | None = None

    def show(self, inspection: Inspection, position: int | None = None, origin: str = "") -> None:
        """With no position, the cursor follows the newest token."""
        self.inspection, self.on_before, self._position = inspection, False, position
        self.origin = origin
        if self._picked not in inspection.setup.neurons:
            self._picked, self.highlighted = None, False
        if self.habit not in inspection.setup.habits:
            self.habit = None

    def open(self, inspection: Inspection) -> None:
        """Put the cursor where a regenerated response first differs, or else on the first mark."""
        self.show(inspection)
        if self.compares:
            self.go_to_first_mark()
            return
        pairs = zip(inspection.before.ids if inspection.before else (), self.tokens, strict=False)
        self.move_to(next((at for at, (old, new) in enumerate(pairs) if old != new.id), None))
        if self.following:
            self.go_to_first_mark()

    def go_to_first_mark(self) -> None:
        """Look in an adapter's base first. If there is no mark, go to the first near miss."""
        if (scale := self.scale) is None:
            return
        for before in (True, False) if self.compares else (self.on_before,):
            tokens = side.tokens if (side := self.side(before)) else ()
            if marks := [at for at, token in enumerate(tokens) if scale.starts_mark(token)]:
                self.on_before = before
                self.move_to(marks[0])
                return
        self.move_to(None)
        self.jump(1)

    @property
    def compares(self) -> bool:
        """Whether the inspection is of an adapter beside its base model."""
        return bool(self.inspection and self.inspection.setup.base)

    @property
    def measured(self) -> list[bool]:
        """Which answers have their habits. These arrive late, and outdate what was drawn."""
        return [side.is_compared for side in self.inspection.passages] if self.inspection else []

    @property
    def habit_choices(self) -> list[str | None]:
        return [None, *(self.inspection.setup.habits if self.inspection else ())]

    @property
    def steering(self) -> Steering:
        """The edits and the guard that will apply to the next response."""
        return self.inspection.edits if self.inspection else UNSTEERED

    @steering.setter
    def steering(self, steering: Steering) -> None:
        if self.inspection:
            self.inspection.edits = steering

    def side(self, before: bool) -> InspectedPassage | None:
        if self.inspection is None:
            return None
        return self.inspection.before if before else self.inspection.passage

    @property
    def passage(self) -> InspectedPassage | None:
        return self.side(self.on_before)

    @property
    def tokens(self) -> Sequence[Token]:
        return self.passage.tokens if self.passage else ()

    @property
    def following(self) -> bool:
        return self._position is None

    @property
    def position(self) -> int:
        last = max(0, len(self.tokens) - 1)
        return last if self._position is None else min(self._position, last)

    @property
    def token(self) -> Token | None:
        return self.tokens[self.position] if self.tokens else None

    @property
    def counterpart(self) -> Token | None:
        """The token at the same position in the other response, if the text before it matches."""
        other, at = self.side(not self.on_before), self.position
        if not (other and self.passage and self.tokens) or at >= len(other.tokens):
            return None
        return other.tokens[at] if other.ids[:at] == self.passage.ids[:at] else None

    def move_to(self, position: int | None) -> None:
        self._position = None if position is None else max(0, min(position, len(self.tokens) - 1))

    def jump(self, step: int) -> bool:
        """Move to the next mark or near miss in this direction, and return whether there is one."""
        count, scale = len(self.tokens), self.scale
        for distance in range(1, count + 1):
            at = (self.position + step * distance) % count
            if scale and (scale.starts_mark(self.tokens[at]) or scale.near_miss(self.tokens[at])):
                self.move_to(at)
                return True
        return False

    @property
    def contributions(self) -> list[Contribution]:
        if not (self.inspection and self.token):
            return []
        return contributions(self.inspection.setup, self.token)

    @property
    def picked(self) -> str | None:
        """The neuron that keys act on: the strongest, until one is chosen."""
        return self._picked or next((row.name for row in self.contributions), None)

    def pick(self, name: str) -> None:
        self._picked = name

    @property
    def scale(self) -> Scale | None:
        """What tokens are coloured by."""
        if self.inspection is None:
            return None
        if self.compares:
            return HabitScale.of(self.habit)
        if self.highlighted and self._picked:
            return neuron_scale(self._picked, self.inspection.passages)
        return dial_scale(self.inspection.setup)
