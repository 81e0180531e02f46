"""vLLM's scheduler, extended to take back tokens for the guard and to pass readings on.

When a request writes a guarded dash or word, it is rewound: the scheduler preempts it and drops its
last tokens. Resuming is cheap, because the prefix cache holds most of what remains. Tokens that
might still be taken back are held here, and the client never sees them.
"""

import time
from collections import Counter
from copy import copy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import RequestStatus

from emdash_guard.backends.vllm.steering import READINGS_KEY, from_arguments, from_config
from emdash_guard.steering.guard.drafts import Draft, joined_words
from emdash_guard.steering.guard.runner import Guard
from vllm_emdash.config import can_rewind, tokens_of

AVOIDED_KEY = "emdash_avoided"
"""The request argument that tells the worker about a rewind. A client may not set it.

It holds a position, and the `avoided` and `retries` of the request's `Draft`.
"""


class _Step(NamedTuple):
    """A request's output from one step, with the logprobs of its token if it asked for them."""

    output: Any
    logprobs: Any


@dataclass
class _RequestState:
    """What the scheduler keeps for one request."""

    dial: str | None
    draft: Draft | None
    held: list[_Step] = field(default_factory=list)
    """One step for each token that may still be taken back."""
    sent: int = 0
    rewinds: Counter[str] = field(default_factory=Counter)
    """The rewinds of each kind since the last output was sent."""
    prefill_stats: Any = None


class SteeringScheduler(Scheduler):
    def __new__(cls, vllm_config: Any, *_: Any, **__: Any) -> Any:
        """Pick the synchronous or the asynchronous class. A command can name only one."""
        is_async = vllm_config.scheduler_config.async_scheduling
        return object.__new__(_AsyncSteeringScheduler if is_async else cls)

    def __init__(self, vllm_config: Any, *arguments: Any, **named: Any) -> None:
        super().__init__(vllm_config, *arguments, **named)
        self._served = from_config(vllm_config.additional_config)
        self._words, self._can_rewind = joined_words(self._served.words), can_rewind(vllm_config)
        self._width = vllm_config.model_config.get_vocab_size()
        self._guard = Guard(tokens_of(vllm_config)[1], self._width, "cpu")

    def add_request(self, request: Any) -> None:
        settings, draft = request.sampling_params, None
        asked = from_arguments(self._served, settings.extra_args)
        if asked.guards and self._can_rewind and not request.resumable:
            ends = {settings.eos_token_id, *settings.stop_token_ids_set} - {None}
            draft = Draft(
                self._guard,
                request.prompt_token_ids or (),
                dashes=bool(asked.guard),
                words=self._words if asked.words else None,
                ends=[token for token in ends if 0 <= token < self._width],
            )
        request.emdash = _RequestState(asked.dial, draft)
        super().add_request(request)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        notes, rows = getattr(model_runner_output, "notes", {}), {}
        sampled = model_runner_output.sampled_token_ids or ()
        for row, (name, tokens) in enumerate(
            zip(model_runner_output.req_ids, sampled, strict=False)
        ):
            request = self.requests.get(name)
            if request is None or not tokens or not _is_wanted(request):
                continue
            state, draft = request.emdash, request.emdash.draft
            if notes or draft is not None:
                rows[name] = row, state
            if draft is None:
                continue
            if kind := draft.add(*tokens, is_last=self._ends(request, *tokens)):
                state.rewinds[kind] += 1
                self._rewind(request, draft)
        clients = super().update_from_output(scheduler_output, model_runner_output)
        for batch in clients.values() if rows else ():
            packed, passed = batch.packed_logprobs, []
            for position, output in enumerate(batch.outputs):
                step = _Step(output, packed and packed.slice_request(position))
                if output.request_id in rows:
                    row, state = rows[output.request_id]
                    own = {name: table[row] for name, table in notes.items()}
                    _attach(output, _note(state, own))
                    passed += _released(step, state)
                else:
                    passed.append(step)
            batch.outputs = [step.output for step in passed]
            batch.packed_logprobs = _packed([step.logprobs for step in passed])
        return clients

    def _ends(self, request: Any, token: int) -> bool:
        settings = request.sampling_params
        return bool(
            token == settings.eos_token_id
            or token in settings.stop_token_ids_set
            or request.num_output_tokens + 1 >= request.max_tokens
            or request.num_tokens + 1 >= self.max_model_len
        )

    def _rewind(self, request: Any, draft: Draft) -> None:
        """Call this before vLLM's own update, which drops this step's token and any in flight."""
        state, dropped = request.emdash, request.num_output_tokens - len(draft)
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            # Keep this out of the preemption count, which operators read as a lack of memory.
            counting, self.collect_stats = self.collect_stats, False  # type: ignore[has-type]
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
            self.collect_stats = counting
        request.drop_stale_output = True
        del request._output_token_ids[len(draft) :]
        del request._all_token_ids[request.num_prompt_tokens + len(draft) :]
        request.truncate_block_hashes(self.hash_block_size, 0)
        structured = request.structured_output_request
        # A grammar is fed no tokens until the reasoning has ended.
        if dropped and structured and structured.reasoning_ended:
            structured.grammar.rollback(dropped)
        for output, _ in state.held[len(draft) - state.sent :]:
            state.prefill_stats = output.prefill_stats or state.prefill_stats
            request.events[:0] = output.events or ()
        del state.held[len(draft) - state.sent :]
        settings = request.sampling_params = copy(request.sampling_params)
        avoided = {AVOIDED_KEY: [request.num_tokens, draft.avoided, draft.retries]}
        settings.extra_args = (settings.extra_args or {}) | avoided


class _AsyncSteeringScheduler(SteeringScheduler, AsyncScheduler):
    pass


def _is_wanted(request: Any) -> bool:
    """Whether vLLM will keep the token that this step sampled."""
    is_stale = request.num_stale_output_tokens and request.drop_stale_output
    return not (is_stale or request.is_finished())


def _note(state: _RequestState, row: dict[str, Any]) -> dict[str, Any]:
    note: dict[str, Any] = {}
    if state.dial and "dial" in row:
        note["dial"] = row["dial"].tolist()
    if state.dial == "full" and "figures" in row:
        note["figures"] = row["figures"].tolist()
    if row.get("stepped_in"):
        note["dashes"] = 1
    return note


def _attach(output: Any, note: dict[str, Any]) -> None:
    """Put the note in the only field that takes arbitrary data. The front end removes it again."""
    if note:
        data = output.kv_transfer_params or {}
        output.kv_transfer_params = data | {READINGS_KEY: data.get(READINGS_KEY, {}) | note}


def _released(step: _Step, state: _RequestState) -> list[_Step]:
    """Hold this step, and return the held steps that can no longer be taken back."""
    if state.draft is None:
        return [step]
    output = step.output
    output.prefill_stats = output.prefill_stats or state.prefill_stats
    state.prefill_stats = None
    state.held.append(step)
    count = len(state.held) if output.finished else state.draft.settled - state.sent
    released, state.held = state.held[:count], state.held[count:]
    state.sent += count
    if released and state.rewinds:
        _attach(released[0].output, {"rewinds": dict(state.rewinds)})
        state.rewinds.clear()
    return released


def _packed(slices: list[Any]) -> Any:
    """The logprobs of a batch of outputs. The front end finds an output's rows by its position.

    A step's table is as wide as its widest request, so rows from different steps are padded to one
    width. The front end reads only as many columns as each request asked for.
    """
    counts = [len(own.logprobs) if own else 0 for own in slices]
    filled = [own for own, count in zip(slices, counts, strict=True) if count]
    if not filled:
        return None
    width = max(own.logprobs.shape[1] for own in filled)

    def widened(table: Any) -> Any:
        missing = width - table.shape[1]
        return np.pad(table, ((0, 0), (0, missing)), "edge") if missing else table

    return LogprobsLists(
        logprob_token_ids=np.concatenate([widened(own.logprob_token_ids) for own in filled]),
        logprobs=np.concatenate([widened(own.logprobs) for own in filled]),
        sampled_token_ranks=np.concatenate([own.sampled_token_ranks for own in filled]),
        cu_num_generated_tokens=list(accumulate(counts[:-1], initial=0)),
    )
