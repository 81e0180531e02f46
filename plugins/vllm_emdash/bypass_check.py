"""Proving that the engine's own forward passes run every mute, on all of a step's tokens.

vLLM's models have many fast paths that read a projection's weight directly, or give a layer only
some of the tokens. They depend on the family, the GPU and the size of the batch, so no list of
options covers them. Instead each mute notes on the device how many tokens it was given, which works
in compiled code and in CUDA graphs too.
"""

from collections.abc import Hashable, Sequence

import torch

from emdash_guard.errors import SteeringError
from vllm_emdash.dense import DenseMute
from vllm_emdash.experts import ExpertMute


class BypassCheck:
    """Reading the counts waits for the device, so each kind of step is checked only once."""

    def __init__(self, mutes: Sequence[DenseMute | ExpertMute], remedy: str) -> None:
        self._mutes, self._remedy = [mute for mute in mutes if mute.neurons], remedy
        self._checked: set[Hashable] = set()
        self._waiting: tuple[Hashable, int] | None = None

    def before_step(self, kind: Hashable, tokens: int) -> None:
        """Steps of one `kind` run the same code. Each mute must be given at least `tokens`."""
        self.after_step()  # a pipeline stage that does not sample has no earlier chance
        if self._mutes and kind not in self._checked:
            self._waiting = kind, tokens
            for mute in self._mutes:
                mute.tokens_seen.zero_()

    def after_step(self) -> None:
        if self._waiting is None:
            return
        kind, tokens = self._waiting
        counts = torch.stack([mute.tokens_seen for mute in self._mutes]).flatten().tolist()
        for mute, count in zip(self._mutes, counts, strict=True):
            if count < tokens:
                raise SteeringError(
                    f"vLLM bypassed the mute on layer {mute.neurons[0].layer}, which got {count} "
                    f"of a step's {tokens} tokens, so answers would not be steered. {self._remedy}"
                )
        self._checked.add(kind)
        self._waiting = None

    def before_capture(self) -> None:
        """A CUDA graph may take another path than the same step took before it was captured."""
        self.after_step()
        self._checked.clear()
