"""The guard's state for each of an engine's request slots, advanced on the device."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.steering.guard.exemptions import CONTEXT_BYTES, MOST_EXEMPTIONS
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.guard.runner import PENALTY, Guard
from emdash_guard.steering.guard.words import MOST_AVOIDED
from vllm_emdash.guard_kernel import guard_step
from vllm_emdash.strengths import upload

_BANS_AT_ONCE = 2048
_CONTEXT_MASK = 256**CONTEXT_BYTES - 1
_RECORD = 3 + MOST_AVOIDED + 2 * MOST_EXEMPTIONS


class GuardRows:
    """Does what `Guard.advance`, `lifted` and `apply` do, in one launch over the banned tokens.

    A slot's record holds how many tokens it was admitted with, its state and context after them,
    the tokens to avoid next, and a value and a mask for each exemption. -1 fills what is unused.
    """

    def __init__(self, guard: Guard, slots: int) -> None:
        self._guard = guard
        self._device = device = guard.masks.device
        self.guarded = np.zeros(slots, dtype=bool)
        self._admitted = torch.tensor(self._record(0, guard.off), device=device).repeat(slots, 1)
        self._followed = torch.zeros(slots, 2, dtype=torch.int64, device=device)
        self._staged: dict[int, NDArray[np.int64]] = {}
        masks = guard.masks.cpu().numpy()
        ends = np.cumsum([0, *masks.sum(1)])
        spans = np.stack([ends[:-1], ends[1:]], 1)[guard.mask_number.cpu().numpy()]
        self._ban_spans = torch.tensor(spans, dtype=torch.int32, device=device)
        self._bans = torch.tensor(masks.nonzero()[1], dtype=torch.int32, device=device)
        endings = (piece[-CONTEXT_BYTES:] for piece in guard.pieces)
        self._endings = torch.tensor([(int.from_bytes(e), 8 * len(e)) for e in endings]).to(device)
        self._require_effect(masks.shape[1])

    def admit(
        self,
        slot: int,
        mode: str | None,
        tokens: Sequence[int],
        prompt_length: int,
        avoided: Sequence[int] = (),
    ) -> None:
        """`tokens` go past the prompt when a preempted or a rewound request comes back."""
        guard, was_guarded = self._guard, self.guarded[slot]
        self.guarded[slot] = bool(mode or avoided)
        if mode is not None:
            prompt = tokens[:prompt_length]
            state = guard.start(mode, prompt, tokens[prompt_length:])
            context, exempt = guard.context(tokens), guard.exemptions(prompt)
            self._staged[slot] = self._record(len(tokens), state, avoided, context, exempt)
        elif avoided or was_guarded:
            self._staged[slot] = self._record(len(tokens), guard.off, avoided)

    def flush(self) -> None:
        while self._staged:
            slot, record = self._staged.popitem()
            upload(torch.from_numpy(record), self._admitted[slot])

    def apply(self, logits: Tensor, slots: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Change float32 `logits` in place. Each row was fed its token at its position.

        Gives each row's highest logit among the dashes that it banned.
        """
        guard, highest = self._guard, logits.new_empty(len(logits))
        guard_step[(len(logits),)](
            *(logits, logits.stride(0), slots, tokens, positions),
            *(self._admitted, self._followed, guard.off),
            *(guard.token_class, guard.next_state, guard.next_state.shape[1], self._endings),
            *(guard.pooled, guard.log_shares, self._ban_spans, self._bans, highest),
            penalty=PENALTY,
            heirs=len(guard.heirs),
            pooled=len(guard.pooled),
            pool_block=triton.next_power_of_2(len(guard.pooled)),
            ban_block=_BANS_AT_ONCE,
            record=_RECORD,
            most_avoided=MOST_AVOIDED,
            most_exempt=MOST_EXEMPTIONS,
            context_mask=_CONTEXT_MASK,
            num_warps=8,
        )
        return highest

    @staticmethod
    def _record(
        length: int,
        state: int,
        avoided: Sequence[int] = (),
        context: bytes = b"",
        exempt: Sequence[bytes] = (),
    ) -> NDArray[np.int64]:
        record = np.full(_RECORD, -1, dtype=np.int64)
        head = [length, state, int.from_bytes(context), *set(avoided)]
        record[: len(head)] = head
        pairs = [n for text in exempt for n in (int.from_bytes(text), 256 ** len(text) - 1)]
        record[3 + MOST_AVOIDED :][: len(pairs)] = pairs
        return record

    def _require_effect(self, width: int) -> None:
        """A kernel that cannot run here should stop the start-up, not the first request."""
        logits = torch.zeros(1, width, device=self._device)
        zero = torch.zeros(1, dtype=torch.long, device=self._device)
        self.admit(0, MODES[0], [0], 1)
        self.flush()
        self.apply(logits, zero, zero, zero)
        self.admit(0, None, [], 0)
        if not (logits < 0).any():
            raise SteeringError("The guard's kernel ran, and banned nothing.")
