"""The guard as a logits processor, for users' own `generate` code."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import LogitsProcessor

from emdash_guard.errors import InputError
from emdash_guard.steering.guard.modes import DEFAULT_MODE, parse_guard
from emdash_guard.steering.guard.runner import Guard
from emdash_guard.steering.vocabulary import read_vocabulary

_MOST_REMEMBERED = 2**16


class GuardLogitsProcessor(LogitsProcessor):
    """Keeps dashes out of the answers of `model.generate`. `mode` is `ban` or `redirect`.

    It cannot take tokens back, so it bans only the dashes that count whatever follows them.

    `generate` does not say where a prompt ends, or which beam a row came from. So a row continues
    a response if this processor has seen it without its last token, and is otherwise a prompt.
    """

    def __init__(self, tokenizer: Any, mode: str = DEFAULT_MODE) -> None:
        if not hasattr(tokenizer, "get_vocab"):
            raise InputError(f"The guard needs a tokenizer, not {type(tokenizer).__name__}.")
        self._mode = parse_guard(mode)
        self._vocabulary = read_vocabulary(tokenizer)
        self._guards: dict[tuple[int, torch.device], Guard] = {}
        self._rows: OrderedDict[int, int] = OrderedDict()
        """The guard's state after each recent row, by the row's hash."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        if self._mode is None:
            return scores
        if (form := (scores.shape[-1], scores.device)) not in self._guards:
            self._guards[form] = Guard(self._vocabulary, *form, bare=True)
        guard = self._guards[form]
        followed = self._follow(guard, input_ids.int().cpu().numpy())
        states = torch.tensor(followed, device=scores.device) + guard.offset(self._mode)
        guarded = guard.apply(scores.clone(), states, redirects=self._mode == "redirect")
        # A redirect must not bring back a token that an earlier processor ruled out.
        return guarded.masked_fill_(scores.isneginf(), -torch.inf)

    def _follow(self, guard: Guard, rows: NDArray[np.int32]) -> list[int]:
        states = []
        for row in rows:
            before = self._rows.get(hash(row[:-1].tobytes())) if len(row) else None
            if before is None:
                states.append(guard.start(DEFAULT_MODE, row.tolist()))
            else:
                states.append(guard.after(before, row[-1]))
        for row, state in zip(rows, states, strict=True):
            self._rows[key := hash(row.tobytes())] = state
            self._rows.move_to_end(key)
        while len(self._rows) > _MOST_REMEMBERED:
            self._rows.popitem(last=False)
        return states
