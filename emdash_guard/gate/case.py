"""One test under one decoding, with everything resolved: what becomes a pytest item."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from emdash_guard.files.prompts import Message, Prompt, with_last_user_turn
from emdash_guard.gate.assertions import Group
from emdash_guard.gate.contexts import Contexts
from emdash_guard.gate.result import Scale
from emdash_guard.gate.schema import Decoding, SuiteTest
from emdash_guard.markers.marker import Marker
from emdash_guard.model.exchange import Effort, Request
from emdash_guard.steering.circuit import Circuit

QUICK_PROMPTS = 16
QUICK_TOKENS = 48


@dataclass(frozen=True)
class Case:
    suite: str
    test: SuiteTest
    """With the suite's settings filled in."""
    decoding_name: str
    decoding: Decoding
    marker: Marker
    groups: list[Group]
    dial: Circuit | None = None
    """The circuit that a dial test reads."""
    is_quick: bool = False
    contexts: Contexts | None = None
    """What a separation test replays, in place of sampling."""
    effort: Effort | None = None
    """The one of the test's reasoning modes that this case asks for."""
    prompts_from: str | None = None
    """Which fields of a data file held the prompts, as a sentence."""
    server_samples: bool = False
    """The server chooses the sampling parameters."""

    @property
    def name(self) -> str:
        return f"{self.test.name}[{self.decoding_name}]"

    @property
    def watched(self) -> list[Group]:
        """The groups that are held against a baseline."""
        return [group for group in self.groups if not group.is_reference]

    @property
    def reads_circuit(self) -> bool:
        return self.test.assertion.reading in ("dial", "separation")

    @property
    def scale(self) -> Scale:
        """Of what is held against a baseline."""
        return "share" if self.test.share else "reading" if self.test.dial else "rate"

    @property
    def asks_least_reasoning(self) -> bool:
        chooses = self.test.template_args.get("enable_thinking") is True or (
            "reasoning_effort" in self.test.template_args
        )
        return self.test.format == "chat" and self.effort in (None, "none") and not chooses

    def request(self, group: Group, prompt: Prompt, sample: int) -> Request:
        test, messages = self.test, prompt.turns
        if group.instruction:
            messages = with_last_user_turn(messages, f"{prompt.text}\n\n{group.instruction}")
        if test.system and messages[0].role != "system":
            messages = (Message("system", test.system), *messages)
        return Request(
            messages=messages,
            format=test.format,
            sampling=self.decoding.sampling,
            max_tokens=test.max_tokens,
            reasoning_effort=self.effort,
            reasoning_tokens=test.reasoning_tokens,
            template_args=test.template_args,
            seed=test.seed,
            sample=sample,
            dial=self.dial,
        )

    def first_requests(self) -> Iterator[Request]:
        """What the first round is sure to ask for. Nothing, where a circuit has to be read."""
        if self.reads_circuit:
            return
        for group in self.groups:
            for prompt in group.prompts:
                for sample in range(self.decoding.rounds[0]):
                    yield self.request(group, prompt, sample)

    def with_all_samples(self) -> "Case":
        """One round of `max_samples`, which makes a sharper baseline."""
        most = self.decoding.rounds[-1]
        return replace(self, decoding=self.decoding.model_copy(update={"samples": most}))

    def with_server_sampling(self) -> "Case":
        """No parameter is sent, so even a greedy test gets sampled text, and is judged as such."""
        rounds = self.decoding.rounds
        decoding = Decoding(temperature=1, samples=rounds[0], max_samples=rounds[-1])
        return replace(self, decoding=decoding, server_samples=True)

    def quick(self) -> "Case":
        """A smoke test: a few prompts, one short sample of each."""
        # Tests over many categories share the allowance, and two-sided ones keep it whole.
        keep = max(2, min(QUICK_PROMPTS, 2 * QUICK_PROMPTS // len(self.groups)))
        return replace(
            self,
            is_quick=True,
            test=self.test.model_copy(
                update={"max_tokens": min(self.test.max_tokens, QUICK_TOKENS)}
            ),
            decoding=self.decoding.model_copy(update={"samples": 1, "max_samples": 1}),
            groups=[replace(g, prompts=sorted(g.prompts, key=_lot)[:keep]) for g in self.groups],
        )


def _lot(prompt: Prompt) -> bytes:
    """A fixed shuffle, so that tests choose the same prompts and pairs stay together."""
    return hashlib.sha256((prompt.pair or prompt.text).encode()).digest()
