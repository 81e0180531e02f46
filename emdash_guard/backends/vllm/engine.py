"""Generating on a vLLM engine, with the same token limits and responses as on transformers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.vllm.launch import checkpoint_arguments, engine_arguments, environment
from emdash_guard.backends.vllm.steering import DIAL_KEY, READINGS_KEY
from emdash_guard.errors import BackendError, EmdashError
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.digests import effective, seed_for
from emdash_guard.model.loading import load_tokenizer
from emdash_guard.model.phases import ControlTokens, Phase
from emdash_guard.model.placement import Placement
from emdash_guard.model.request import Request, Response
from emdash_guard.model.sequence import DecodingSequence, render

_AS_LONG_AS_FITS = -1


class Engine:
    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, settings: BackendSettings
    ) -> None:
        os.environ.update(environment())
        # `vllm serve` sets this too. The default forks, which is unsafe once threads are running.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        steering, self._tokenizer = settings.steering, load_tokenizer(checkpoint)
        options = {
            "dtype": placement.dtype,
            "max_model_len": _AS_LONG_AS_FITS,
            "enforce_eager": placement.kind == "cpu",
            "load_format": "safetensors",
            **checkpoint_arguments(checkpoint),
        }
        options |= {"max_num_seqs": settings.batch_size} if settings.batch_size else {}
        if steering.circuit or steering.guards or checkpoint.adapter:
            options |= engine_arguments(steering, checkpoint.adapter)
        try:
            from vllm import LLM

            self._llm = LLM(str(checkpoint.base), **options)
        except EmdashError:
            raise
        except Exception as error:  # an engine fails to start in many ways
            raise BackendError(
                f"vLLM cannot run {checkpoint.name}: {error} Its log has the cause. "
                "The transformers backend may run it: --emdash-backend=transformers."
            ) from error
        self._engine = self._llm.llm_engine
        config = self._engine.model_config
        self._context = config.max_model_len
        ends = config.try_get_generation_config().get("eos_token_id")
        self._controls = ControlTokens(self._tokenizer, ends)
        self._names = map(str, count())

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        rows = [self._row(index, request) for index, request in enumerate(requests)]
        running: dict[str, DecodingSequence] = {}
        try:
            while rows or running:
                for row in rows:
                    while row.forced is not None and not row.finished:
                        row.add(row.forced)
                        if row.request.dial:  # a forced token is markup, so its reading is unused
                            row.readings.setdefault("dial", []).append(0.0)
                    if row.finished:
                        yield row.index, row.response()
                    else:
                        running[self._submit(row)] = row
                rows = self._step(running) if running else []
        except EmdashError:
            raise
        except Exception as error:
            raise BackendError(f"vLLM failed while generating: {error}") from error
        finally:
            with suppress(Exception):  # a dead engine has nothing left to abort
                self._engine.abort_request(list(running))

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _row(self, index: int, request: Request) -> DecodingSequence:
        prompt = render(self._tokenizer, request, self._context)
        return DecodingSequence(index, request, prompt, self._controls, self._context)

    def _submit(self, row: DecodingSequence) -> str:
        """Ask vLLM for the rest of a sequence.

        The token limit has to be exact, because the guard makes a last check where an answer ends.
        """
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        name, request, tokens = next(self._names), row.request, [*row.prompt.tokens, *row.tokens]
        limit = request.max_tokens - row.phases.count(Phase.ANSWER)
        may_reason = not row.tokens and self._controls.is_likely_to_reason(tokens)
        # The sequence itself enforces the separate limits on the reasoning and on the answer.
        if may_reason or row.phase is not Phase.ANSWER:
            limit += request.reasoning_tokens
        parameters = SamplingParams(
            **vars(effective(request.sampling)),
            seed=None if request.sampling.greedy else seed_for(request),
            max_tokens=min(limit, self._context - len(tokens)),
            stop_token_ids=sorted(self._controls.ends),
            ignore_eos=True,
            detokenize=False,
            extra_args={DIAL_KEY: "on"} if request.dial else None,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(name, {"prompt_token_ids": tokens}, parameters)
        return name

    def _step(self, running: dict[str, DecodingSequence]) -> list[DecodingSequence]:
        """Run one step. Return the sequences that have finished or used up their reasoning."""
        stopped: dict[str, DecodingSequence] = {}
        outputs: list[Any] = self._engine.step()
        for output in outputs:
            if output.request_id in stopped:  # tokens that the guard held back come together
                continue
            row, [written] = running[output.request_id], output.outputs
            if written.finish_reason not in (None, "length", "stop"):
                raise BackendError(
                    f"vLLM gave up on {row.request.excerpt}: {written.finish_reason}."
                )
            for token in written.token_ids:
                if not row.finished and row.forced is None:
                    row.add(token)
                    if row.request.dial:
                        reading = getattr(output, READINGS_KEY).pop(0)
                        row.readings.setdefault("dial", []).append(reading["dial"])
            if output.finished or row.finished or row.forced is not None:
                stopped[output.request_id] = running.pop(output.request_id)
        if stopped:
            self._engine.abort_request(list(stopped))
        return list(stopped.values())
