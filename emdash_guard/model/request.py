"""What every backend is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from emdash_guard.records.prompts import Message

Format = Literal["chat", "raw"]
Effort = Literal["default", "none", "low", "medium", "high", "xhigh", "max"]
Reading = Literal["expected", "dial", "separation"]
GREETING = Message("user", "Say hello.")
"""A prompt that any model answers briefly, to find out how it behaves."""
_TAG_TOKENS = 48
"""Enough for the longest ending of reasoning, spelled one byte at a time."""


@dataclass(frozen=True)
class Sampling:
    """Every sampling parameter. The defaults are neutral, never the model's own."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


DEFAULT_SAMPLING = Sampling(temperature=0.7, top_p=0.9)
"""For the commands that sample with no suite to say how."""


@dataclass(frozen=True)
class SavedTokens:
    """What another checkpoint wrote, and the positions at which to read the dial."""

    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    vocabulary: str


@dataclass(frozen=True)
class Request:
    """One sample of one prompt."""

    messages: tuple[Message, ...]
    """The whole conversation. The raw format has one user message: the text to continue."""
    format: Format = "chat"
    sampling: Sampling = Sampling()
    max_tokens: int = 256
    """The answer's budget. Reasoning has its own."""
    reasoning_effort: Effort | None = "default"
    """`default` is the mode that the model is served in. Raw text has no mode, and ignores this.

    The first release stored None for a chat with the least reasoning, so it is read as `none`.
    """
    reasoning_tokens: int = 1024
    template_args: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    """The suite's seed. A backend derives this request's own from it, the prompt and `sample`."""
    sample: int = 0
    dial: Any = None
    """A `Circuit` to read while the response is generated. This layer uses only its digest."""
    replay: SavedTokens | None = None
    """Read `dial` on these, and write nothing. It takes the 'separation' reading."""

    @property
    def prompt(self) -> str:
        """The last user turn."""
        return next(m.content for m in reversed(self.messages) if m.role == "user")

    @property
    def most_tokens(self) -> int:
        """The most that a local model may write for this request."""
        # Reasoning with no opening tag runs on the answer's budget until its closing tag comes.
        return self.max_tokens + max(self.reasoning_tokens, self.max_tokens) + _TAG_TOKENS

    def greeting(self) -> "Request":
        """A greeting under this request's settings and system prompt."""
        system = (message for message in self.messages if message.role == "system")
        return replace(self, messages=(*system, GREETING), sample=0)

    def as_data(self) -> dict[str, Any]:
        """Plain data, with a circuit named by its digest."""
        # Not `asdict`, whose deep copies would be most of a cached run's time.
        data = vars(self) | {
            "messages": [message.as_data() for message in self.messages],
            "sampling": dict(vars(self.sampling)),
            "template_args": dict(self.template_args),
            "dial": self.dial.digest() if self.dial else None,
        }
        replay = data.pop("replay")
        return data | {"replay": dict(vars(replay))} if replay else data

    @property
    def excerpt(self) -> str:
        """The prompt, quoted and short enough for an error message."""
        prompt = self.prompt
        return repr(prompt if len(prompt) <= 120 else f"{prompt[:70]} ... {prompt[-45:]}")


@dataclass(frozen=True)
class Response:
    """A model's reply. Only `answer` is ever counted."""

    answer: str
    """Blank when the model gave no answer, or only reasoning."""
    reasoning: str = ""
    truncated: bool = False
    tokens: int | None = None
    expected: Mapping[str, float] | None = None
    """Per marker, its probability summed over the answer's positions, where logits are at hand."""
    dial: tuple[float, ...] | None = None
    """The circuit's reading that decided each answer token, where a circuit is being read."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain data for the run record: the rendered prompt, the seed, the parameters sent."""
    fault: str | None = None
    """Why this is no answer, whatever text it has: a filter, a refusal, a failed row."""
