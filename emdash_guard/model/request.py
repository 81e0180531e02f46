"""The request that every backend takes, and the response that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from emdash_guard.records.prompts import Message

Format = Literal["chat", "raw"]
Effort = Literal["default", "none", "low", "medium", "high", "xhigh", "max"]
Reading = Literal["expected", "dial", "separation"]
GREETING = Message("user", "Say hello.")
"""A prompt that any model answers briefly, to find out how it behaves."""
_TAG_TOKENS = 48
"""Enough tokens for the longest tag that ends reasoning, spelled one byte at a time."""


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
"""Used by the commands that have no suite to take their sampling from."""


@dataclass(frozen=True)
class SavedTokens:
    """Tokens that another checkpoint wrote, and the positions at which to read the dial."""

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
    """`default` leaves the model in its own mode, and None means `none`. Raw text ignores it."""
    reasoning_tokens: int = 1024
    template_args: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    """The suite's seed. A backend derives this request's own from it, the prompt and `sample`."""
    sample: int = 0
    dial: Any = None
    """A `Circuit` to read while the response is generated. This layer uses only its digest."""
    replay: SavedTokens | None = None
    """Tokens on which to read `dial`, in place of generating. A separation test uses this."""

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
        """Every field as plain data, with a circuit named by its digest."""
        # Not `asdict`, whose deep copies would be most of a cached run's time.
        return vars(self) | {
            "messages": [message.as_data() for message in self.messages],
            "sampling": dict(vars(self.sampling)),
            "template_args": dict(self.template_args),
            "dial": self.dial.digest() if self.dial else None,
            "replay": dict(vars(self.replay)) if self.replay else None,
        }

    @property
    def excerpt(self) -> str:
        """The prompt, quoted and short enough for an error message."""
        prompt = self.prompt
        return repr(prompt if len(prompt) <= 120 else f"{prompt[:70]} ... {prompt[-45:]}")


@dataclass(frozen=True)
class Response:
    """A model's response. Marks are counted only in `answer`."""

    answer: str
    """Blank when the model gave no answer, or only reasoning."""
    reasoning: str = ""
    truncated: bool = False
    tokens: int | None = None
    """How many tokens the model wrote, reasoning included."""
    expected: Mapping[str, float] | None = None
    """For each marker, its probability summed over the answer. It needs the model's logits."""
    dial: tuple[float, ...] | None = None
    """The dial's reading at each token of the answer, if the request asked for it."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain data for the run record: the rendered prompt, the seed, the parameters sent."""
    fault: str | None = None
    """Why this does not count as an answer, whatever its text: a filter or a refusal, say."""
    token_ids: Sequence[int] | None = None
    """Every token that a local model wrote. It is an array, which takes far less memory."""
    probabilities: Mapping[str, Sequence[Any]] | None = None
    """What mining recorded at each token of the answer. `steering.decoding` has its form."""

    def as_data(self) -> dict[str, Any]:
        """The fields that go into a run's records. Tokens are kept only in the cache."""
        return {k: v for k, v in vars(self).items() if k not in ("token_ids", "probabilities")}
