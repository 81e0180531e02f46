"""The dial's readings, on their way from a worker to the client.

vLLM has no place for a plugin's output, so the readings travel in four steps:

1. A worker takes them on the device (`StepReadings`).
2. They leave the device with the sampled tokens, as *notes* on the step's output (`carry_notes`).
   The scheduler then attaches each request's notes to that request's output.
3. The front end turns the numbers into the fields that a client sees (`ReplyTracker`).
4. Those fields are inserted into the HTTP response (`HttpExchange`).
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Send
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.logger import init_logger
from vllm.v1.outputs import ModelRunnerOutput

from emdash_guard.backends.vllm.steering import READINGS_KEY, merged_adapter
from emdash_guard.dial.readings import TokenDescriber, TokenProbabilities, probability_rows
from emdash_guard.errors import EmdashError
from emdash_guard.model.phases import ControlTokens
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering
from vllm_emdash.buffers import DialReader
from vllm_emdash.config import tokens_of
from vllm_emdash.metrics import Style, count_answer

if TYPE_CHECKING:  # the front end imports this module, and does not need the model's code
    from vllm_emdash.neurons import Mute

_LEVELS = (None, "on", "full")


class StepReadings:
    """A worker's readings of each step. They are taken only if a request in it wants them."""

    def __init__(
        self,
        config: Any,
        circuit: Circuit,
        mutes: Sequence["Mute"],
        strengths: Tensor,
    ) -> None:
        self._dial = DialReader(circuit, mutes, strengths, tensor_model_parallel_all_reduce)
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

    def keep_probabilities(self, batch: Any, logits: Tensor) -> None:
        """Call this before the sampler runs, because the sampler may change the logits in place."""
        wanted = self._level(batch) == "full"
        self._probabilities = logits.softmax(-1, dtype=torch.float32) if wanted else None

    def take(self, batch: Any, sampled: Tensor) -> dict[str, Tensor]:
        taken = {"dial": self._dial.read(batch.logits_indices)} if self._level(batch) else {}
        if self._probabilities is not None:
            taken["figures"] = probability_rows(self._probabilities, sampled, *self._columns)
            self._probabilities = None
        return taken

    def _level(self, batch: Any) -> str | None:
        return _LEVELS[int(self._levels[batch.idx_mapping_np].max(initial=0))]


Notes = dict[str, NDArray[np.generic]]
"""Up to three tables, each with a row for every request of the step.

`dial` has the dial and the activations, and `figures` has the probabilities. `stepped_in` says
whether the likeliest token was a dash that the guard banned.
"""
TakeNotes = Callable[[Tensor], dict[str, Tensor]]

_due: list[tuple[list[str], TakeNotes]] = []


class NotedOutput(ModelRunnerOutput):
    notes: Notes


def note_step(request_ids: list[str], take: TakeNotes) -> None:
    """Arrange for `take` to be called with the tokens that this step samples."""
    _due[:] = [(request_ids, take)]


@cache
def carry_notes() -> None:
    """Make vLLM's model runner copy the notes off the device together with the sampled tokens.

    The worker therefore never has to wait for the device a second time.
    """
    from vllm.v1.worker.gpu import model_runner

    stock: Any = model_runner.AsyncOutput

    class NotingOutput(stock):
        def __init__(self, model_runner_output: Any, sampler_output: Any, **rest: Any) -> None:
            request_ids, take = _due.pop() if _due else (None, None)
            is_due = take is not None and request_ids is model_runner_output.req_ids
            taken = take(sampler_output.sampled_token_ids) if take and is_due else {}
            # These copies are queued before the event that `get_output` waits for.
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


_PROMPT_TAIL = 256
"""This many of a prompt's last tokens are enough to tell if the reply begins inside reasoning."""


class ServedModel:
    """What the front end knows of an engine's model and steering. All its replies share this."""

    def __init__(self, config: Any, served: Steering) -> None:
        self.served, merged = served, merged_adapter(config.additional_config)
        self._own = Style.of(
            served, config.model_config.served_model_name if merged else "", merged
        )
        self._styles: dict[tuple[str, str], Style] = {}
        self.tokenizer, self.vocabulary = tokens_of(config)
        ends = config.model_config.try_get_generation_config().get("eos_token_id")
        self.controls = ControlTokens(self.tokenizer, ends)
        self.neurons = (
            [str(neuron) for neuron in served.circuit.addresses] if served.circuit else []
        )

    def style(self, lora_request: Any) -> Style:
        if lora_request is None:
            return self._own
        key = name, folder = lora_request.lora_name, lora_request.lora_path
        if key not in self._styles:
            self._styles[key] = Style.of(self.served, name, Path(folder))
        return self._styles[key]


class ReplyTracker:
    """Follows one reply while it is generated.

    It appends each token's reading to `readings`, and counts the finished answer in the metrics.
    """

    def __init__(
        self,
        model: ServedModel,
        style: Style,
        steering: Steering,
        prompt: list[int],
        choice: int,
        readings: list[dict[str, Any]],
    ) -> None:
        self._model, self._style, self._steering, self._choice = model, style, steering, choice
        self._phase_tracker = model.controls.follow(prompt[-_PROMPT_TAIL:])
        self._describer = TokenDescriber(model.vocabulary, model.tokenizer, model.neurons)
        self._interventions = Counter[str]()
        self.readings = readings

    def add(self, tokens: list[int], note: dict[str, Any]) -> None:
        for token in tokens:
            self._phase_tracker.add(token, markup=token in self._model.controls.ends)
            if "dial" in note:
                dial, *activations = note["dial"]
                reading = self._describer.brief_fields(token, self._phase_tracker.phases[-1], dial)
                if figures := note.get("figures"):
                    reading |= self._describer.full_fields(
                        token, TokenProbabilities.of(figures), activations
                    )
                self.readings.append({"choice": self._choice, **reading})
        if note:
            self._interventions.update(note.get("rewinds"), dashes=note.get("dashes", 0))

    def end(self) -> None:
        answer = self._phase_tracker.split().answer
        try:
            count_answer(self._style, self._steering, answer, self._interventions)
        except EmdashError as error:  # a pattern that ran too long must not stop the server
            init_logger("vllm.emdash").error("An answer's marks were not counted: %s", error)


_OBJECT = re.compile(rb'(?:\A|^data: )\{(?=")', re.MULTILINE)


@dataclass
class HttpExchange:
    """The state of one HTTP request and its response. No other request can reach it."""

    is_structured: bool = False
    """Whether the client asked for structured output. vLLM's parsers add constraints too."""
    readings: list[dict[str, Any]] | None = field(default=None, repr=False)
    """The readings that have not been sent yet. None unless the request asked for the dial."""

    def adding_readings(self, send: Send) -> Send:
        """Wrap `send`, so that the readings go into the reply's JSON or its next stream event."""
        waiting: list[Message] = []

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start" and self.readings is not None:
                if "content-length" in Headers(raw=message["headers"]):
                    waiting.append(message)
                    return
            elif self.readings is not None and (self.readings or waiting):
                message = {**message, "body": self._with_readings(message.get("body", b""))}
                for start in waiting:
                    MutableHeaders(scope=start)["content-length"] = str(len(message["body"]))
                    await send(start)
                waiting.clear()
            await send(message)

        return sending

    def _with_readings(self, body: bytes) -> bytes:
        if self.readings is None or not (opening := _OBJECT.search(body)):
            return body
        member = json.dumps({READINGS_KEY: {"tokens": self.readings}}, separators=(",", ":"))
        self.readings.clear()
        return b"%s%s,%s" % (body[: opening.end()], member[1:-1].encode(), body[opening.end() :])


CURRENT_EXCHANGE: ContextVar[HttpExchange | None] = ContextVar("emdash_exchange", default=None)
