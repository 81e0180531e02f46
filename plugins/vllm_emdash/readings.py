"""The dial's readings, on their way from a worker to the client."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Send
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.logger import init_logger
from vllm.v1.outputs import ModelRunnerOutput

from emdash_guard.backends.vllm.steering import READINGS_KEY
from emdash_guard.dial.readings import Describer, Figures, figure_rows
from emdash_guard.errors import EmdashError
from emdash_guard.model.phases import ControlTokens
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering
from vllm_emdash.config import tokens_of
from vllm_emdash.experts import ExpertMute
from vllm_emdash.metrics import count_answer, counted_markers
from vllm_emdash.neurons import DenseMute, DialRows

# A worker's readings of each step, taken only when a request in it has asked for them.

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
        marks = vocabulary.whole_marks(circuit.dial_marker())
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


# What a worker notes about each sampled token, and its way to the scheduler.
#
# Notes leave the device with the tokens themselves, so nothing waits for them.

Notes = dict[str, NDArray[np.generic]]
"""Tables with a row for each request of the step: `stepped_in`, `dial` and `figures`."""
TakeNotes = Callable[[Tensor], dict[str, Tensor]]

_due: list[tuple[list[str], TakeNotes]] = []


class NotedOutput(ModelRunnerOutput):
    notes: Notes


def note_step(request_ids: list[str], take: TakeNotes) -> None:
    """Have `take` called with the tokens that this step samples."""
    _due[:] = [(request_ids, take)]


@cache
def carry_notes() -> None:
    """vLLM's output has no field for a plugin, so the model runner gets a class that adds one."""
    from vllm.v1.worker.gpu import model_runner

    stock: Any = model_runner.AsyncOutput

    class NotingOutput(stock):
        def __init__(self, model_runner_output: Any, sampler_output: Any, **rest: Any) -> None:
            request_ids, take = _due.pop() if _due else (None, None)
            is_due = take is not None and request_ids is model_runner_output.req_ids
            taken = take(sampler_output.sampled_token_ids) if take and is_due else {}
            # Queued ahead of the event that `get_output` waits for.
            self._notes = {name: t.to("cpu", non_blocking=True) for name, t in taken.items()}
            super().__init__(model_runner_output, sampler_output, **rest)

        def get_output(self) -> Any:
            output = super().get_output()
            if not self._notes:
                return output
            noted = NotedOutput(**{one.name: getattr(output, one.name) for one in fields(output)})
            noted.notes = {name: table.numpy() for name, table in self._notes.items()}
            return noted

    model_runner.AsyncOutput = NotingOutput


# Following each reply in vLLM's front end: its readings as they come, and its marks at the end.

_PROMPT_TAIL = 256
"""Tokens enough to tell whether a response begins inside reasoning."""


class Replies:
    """What all the replies of one engine share."""

    def __init__(self, config: Any, served: Steering) -> None:
        self.served, self.markers = served, counted_markers(served)
        self.tokenizer, self.vocabulary = tokens_of(config)
        ends = config.model_config.try_get_generation_config().get("eos_token_id")
        self.controls = ControlTokens(self.tokenizer, ends)
        self.neurons = (
            [str(neuron) for neuron in served.circuit.addresses] if served.circuit else []
        )


class Reply:
    """`readings` is where its readings go."""

    def __init__(
        self,
        shared: Replies,
        steering: Steering,
        prompt: list[int],
        choice: int,
        readings: list[dict[str, Any]],
    ) -> None:
        self._shared, self._steering, self._choice = shared, steering, choice
        self._tracker = shared.controls.follow(prompt[-_PROMPT_TAIL:])
        self._describer = Describer(shared.vocabulary, shared.tokenizer, shared.neurons)
        self._interventions = Counter[str]()
        self.readings = readings

    def add(self, tokens: list[int], note: dict[str, Any]) -> None:
        for token in tokens:
            self._tracker.add(token, markup=token in self._shared.controls.ends)
            if "dial" in note:
                dial, *activations = note["dial"]
                reading = self._describer.briefly(token, self._tracker.phases[-1], dial)
                if figures := note.get("figures"):
                    reading |= self._describer.in_full(token, Figures.of(figures), activations)
                self.readings.append({"choice": self._choice, **reading})
        if note:
            self._interventions.update(note.get("rewinds"), dashes=note.get("dashes", 0))

    def end(self) -> None:
        answer = self._tracker.split().answer
        try:
            count_answer(self._steering, answer, self._shared.markers, self._interventions)
        except EmdashError as error:  # a pattern that ran too long must not stop the server
            init_logger("vllm.emdash").error("An answer's marks were not counted: %s", error)


# One HTTP request, as the code that serves it sees it. No other request can reach it.

_OBJECT = re.compile(rb'(?:\A|^data: )\{(?=")', re.MULTILINE)


@dataclass
class Exchange:
    is_structured: bool = False
    """Whether the client constrained the answer. A parser may add constraints of its own."""
    readings: list[dict[str, Any]] | None = field(default=None, repr=False)
    """Those that have not been sent yet. None unless it asked for the dial."""

    def adding_readings(self, send: Send) -> Send:
        """Puts them in a reply's JSON, or in the next event of its stream."""
        waiting: list[Message] = []

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start" and self.readings is not None:
                if "content-length" in Headers(raw=message["headers"]):
                    waiting.append(message)
                    return
            elif self.readings is not None and (self.readings or waiting):
                message = {**message, "body": self._spliced(message.get("body", b""))}
                for start in waiting:
                    MutableHeaders(scope=start)["content-length"] = str(len(message["body"]))
                    await send(start)
                waiting.clear()
            await send(message)

        return sending

    def _spliced(self, body: bytes) -> bytes:
        if self.readings is None or not (opening := _OBJECT.search(body)):
            return body
        member = json.dumps({READINGS_KEY: {"tokens": self.readings}}, separators=(",", ":"))
        self.readings.clear()
        return b"%s%s,%s" % (body[: opening.end()], member[1:-1].encode(), body[opening.end() :])


CURRENT: ContextVar[Exchange | None] = ContextVar("emdash_exchange", default=None)
