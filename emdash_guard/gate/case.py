"""One test under one decoding, with everything resolved: what becomes a pytest item."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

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
HALF = 0.5
_FEWEST_TO_HALVE, _FEWEST_IN_A_HALF = 64, 5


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
    def reads_whole_file(self) -> bool:
        """It has no prompts of its own, and judges every reply in a file of recorded ones."""
        return self.test.prompts is None and not self.contexts

    @property
    def name(self) -> str:
        return f"{self.test.name}[{self.decoding_name}]"

    @property
    def watched(self) -> list[Group]:
        """The groups that are held against a baseline."""
        return [group for group in self.groups if not group.is_reference]

    @cached_property
    def has_separate_groups(self) -> bool:
        """Several groups are held against a baseline, and no prompt is in two of them."""
        prompts = [turns for group in self.watched for turns in {p.turns for p in group.prompts}]
        return len(self.watched) > 1 and 0 < len(prompts) == len(set(prompts))

    @property
    def reads_circuit(self) -> bool:
        return self.test.assertion.reading in ("dial", "separation")

    @property
    def scale(self) -> Scale:
        """Of what is held against a baseline."""
        if self.test.share or self.test.answers:
            return "share"
        return "reading" if self.test.dial else "rate"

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

    @cached_property
    def looks(self) -> list[float]:
        """Samples per prompt at each look. HALF is one sample of half the prompts."""
        decoding, groups = self.decoding, self.groups
        halves = (sum(map(self.is_in_first_half, group.prompts)) for group in groups)
        is_large = sum(len(group.prompts) for group in groups) >= _FEWEST_TO_HALVE
        may_halve = decoding.samples is None and decoding.rounds[-1] > 1 and is_large
        return [HALF] * (may_halve and min(halves) >= _FEWEST_IN_A_HALF) + [*decoding.rounds]

    def is_in_first_half(self, prompt: Prompt) -> bool:
        """By lot, which is the same in every test, so that they share their responses."""
        return _lot(prompt)[self.test.seed % 32] % 2 == 0

    def samples_of(self, prompt: Prompt, look: float) -> int:
        return int(self.is_in_first_half(prompt) if look == HALF else look)

    def requests(self, look: float) -> Iterator[Request]:
        """All that it has asked for by this look."""
        for group in self.groups:
            for prompt in group.prompts:
                for sample in range(self.samples_of(prompt, look)):
                    yield self.request(group, prompt, sample)

    def first_requests(self) -> Iterator[Request]:
        """What it is sure to ask for. Nothing, where a circuit has to be read."""
        return iter(()) if self.reads_circuit else self.requests(self.looks[0])

    def with_all_samples(self) -> "Case":
        """One round of `max_samples`, which makes a sharper baseline."""
        most = self.decoding.rounds[-1]
        return replace(self, decoding=self.decoding.model_copy(update={"samples": most}))

    def with_server_sampling(self) -> "Case":
        """No parameter is sent, so even a greedy test gets sampled text, and is judged as such."""
        most = self.decoding.rounds[-1]
        decoding = Decoding(temperature=1, samples=self.decoding.samples, max_samples=most)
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
