"""`separation`: whether the model tells dash contexts from comma contexts inside."""

from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.values import Text
from emdash_guard.gate.assertions.dial import DialAssertion
from emdash_guard.gate.contexts import Contexts, load_contexts
from emdash_guard.model.exchange import Reading


class SeparationAssertion(DialAssertion):
    """Bounds the dial at another checkpoint's dash contexts, less that at its comma contexts."""

    contexts: Text
    """A file that `emdash-guard probe --save-contexts` wrote, relative to the suite."""

    @property
    def reading(self) -> Reading:
        return "separation"

    def own_contexts(self, folder: Path) -> Contexts:
        contexts = load_contexts(folder / self.contexts)
        if "marker" in self.model_fields_set and self.marker != contexts.marker:
            raise InputError(f"these contexts are of {contexts.marker}, not of {self.marker}.")
        return contexts
