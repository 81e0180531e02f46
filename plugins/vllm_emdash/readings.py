"""A worker's readings of each step, taken only when a request in it has asked for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce

from emdash_guard.dial.readings import figure_rows
from emdash_guard.steering.circuit import Circuit
from vllm_emdash.dense import DenseMute
from vllm_emdash.dial_rows import DialRows
from vllm_emdash.experts import ExpertMute
from vllm_emdash.tokens import tokens_of

_LEVELS = (None, "on", "full")


class Readings:
    def __init__(
        self,
        config: Any,
        circuit: Circuit,
        mutes: Sequence[DenseMute | ExpertMute],
        strengths: Tensor,
    ) -> None:
        self._dial = DialRows(circuit, mutes, strengths, tensor_model_parallel_all_reduce)
        self._levels = np.zeros(config.scheduler_config.max_num_seqs, dtype=np.int8)
        _, vocabulary = tokens_of(config)
        marks = vocabulary.whole_marks(circuit.find_markers()[0])
        width = config.model_config.get_vocab_size()
        self._columns = [
            torch.tensor([at for at in ids if at < width]).long().to(strengths.device)
            for ids in (marks, vocabulary.contrast_tokens(circuit.contrast, marks))
        ]
        self._probabilities: Tensor | None = None

    def admit(self, slot: int, level: str | None) -> None:
        self._levels[slot] = _LEVELS.index(level)

    def see(self, batch: Any, logits: Tensor) -> None:
        """Ahead of the sampler, which may change the logits in place."""
        wanted = self._level(batch) == "full"
        self._probabilities = logits.softmax(-1, dtype=torch.float32) if wanted else None

    def take(self, batch: Any, sampled: Tensor) -> dict[str, Tensor]:
        taken = {"dial": self._dial.read(batch.logits_indices)} if self._level(batch) else {}
        if self._probabilities is not None:
            taken["figures"] = figure_rows(self._probabilities, sampled, *self._columns)
            self._probabilities = None
        return taken

    def _level(self, batch: Any) -> str | None:
        return _LEVELS[int(self._levels[batch.idx_mapping_np].max(initial=0))]
