"""Following each reply in vLLM's front end: its readings as they come, and its marks at the end."""

from collections import Counter
from typing import Any

from vllm.logger import init_logger

from emdash_guard.dial.readings import Describer, Figures
from emdash_guard.errors import EmdashError
from emdash_guard.model.phases import ControlTokens
from emdash_guard.steering.steering import Steering
from vllm_emdash.metrics import count_answer, counted_markers
from vllm_emdash.tokens import tokens_of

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
