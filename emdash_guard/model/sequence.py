"""One response while it is generated, from its prompt's tokens to its finished text."""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from emdash_guard.errors import RequestError
from emdash_guard.model.digests import seed_for
from emdash_guard.model.phases import ControlTokens, Phase
from emdash_guard.model.request import Request, Response

PINNED_DATE = datetime(2025, 8, 5)
# Templates that print today's date would give a new prompt every day. A function cannot be
# passed to a template, so a macro shadows the one that transformers provides.
_PINNED_CLOCK = (
    "{%- macro strftime_now(format) -%}{{ format"
    + "".join(f"|replace('%{c}', '{PINNED_DATE.strftime(f'%{c}')}')" for c in "YymdbBaAHMS")
    + " }}{%- endmacro -%}"
)


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    tokens: tuple[int, ...]


def render(tokenizer: Any, request: Request, context: int | None = None) -> RenderedPrompt:
    """The prompt as the model sees it. It must leave room to answer within `context` tokens."""
    raw = request.format == "raw"
    text = request.prompt if raw else _chat_text(tokenizer, request)
    # A chat template writes its own BOS token.
    tokens = tokenizer.encode(text, add_special_tokens=raw, verbose=False)
    if raw and len(tokens) > 1 and tokens[0] == tokens[1] == tokenizer.bos_token_id:
        tokens = tokens[1:]
    if not tokens:
        raise RequestError("The prompt is empty, so there is nothing to continue.")
    if context is not None and len(tokens) >= context:
        raise RequestError(
            f"The prompt {request.excerpt} has {len(tokens):,} tokens, which leaves no room in "
            f"the model's context of {context:,}."
        )
    return RenderedPrompt(text, tuple(tokens))


def _chat_text(tokenizer: Any, request: Request) -> str:
    if not tokenizer.chat_template:
        raise RequestError(
            "This model has no chat template, so it is probably a base model. "
            "Give it text to continue, with `format: raw` in the suite."
        )
    template = tokenizer.get_chat_template()
    arguments = _template_arguments(template, request)
    try:
        text = tokenizer.apply_chat_template(
            [message.for_template() for message in request.messages],
            chat_template=_PINNED_CLOCK + template if "strftime_now" in template else template,
            add_generation_prompt=True,
            tokenize=False,
            **arguments,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError(
            f"The model's chat template refuses the prompt {request.excerpt}: {error}"
        ) from error
    return str(text)


def _template_arguments(template: str, request: Request) -> dict[str, Any]:
    thinks = request.reasoning_effort not in (None, "none")
    arguments: dict[str, Any] = {}
    if request.reasoning_effort != "default":
        if "reasoning_effort" in template:
            arguments["reasoning_effort"] = request.reasoning_effort if thinks else "low"
        if "enable_thinking" in template:
            arguments["enable_thinking"] = thinks
    arguments.update(request.template_args)
    if not isinstance(arguments.get("enable_thinking", False), bool):
        raise RequestError("The template argument 'enable_thinking' must be true or false.")
    return arguments


class DecodingSequence:
    """A request that is being decoded: its tokens so far, its budgets and its random numbers."""

    def __init__(
        self,
        index: int,
        request: Request,
        prompt: RenderedPrompt,
        controls: ControlTokens,
        context: int | None,
    ) -> None:
        self.index = index
        """The request's position among those given."""
        self.request = request
        self.prompt = prompt
        self.random = random.Random(seed_for(request))
        self.readings: dict[str, Any] = {}
        """What observers record: lists with an entry for each token, or dicts of such lists."""
        self.rewinds = 0
        self._controls = controls
        self._room = None if context is None else context - len(prompt.tokens)
        self._begin()

    def _begin(self) -> None:
        self.finished = False
        self.truncated = False
        self.reasoning_cut = False
        self._tracker = self._controls.follow(self.prompt.tokens)
        self._closing: list[int] = []
        self._keep_to_budgets()

    @property
    def tokens(self) -> list[int]:
        """Every generated token, with the one that ended the turn."""
        return self._tracker.tokens

    @property
    def known(self) -> tuple[int, ...]:
        """The prompt, and the tokens so far."""
        return (*self.prompt.tokens, *self.tokens)

    @property
    def phases(self) -> list[Phase]:
        """What each of `tokens` is. A late closing tag turns earlier tokens into reasoning."""
        return self._tracker.phases

    @property
    def phase(self) -> Phase:
        """What the next token will be, unless it is a tag or ends the turn."""
        return Phase.MARKUP if self._closing else self._tracker.phase

    @property
    def expected_length(self) -> int:
        """The most tokens that the sequence is likely to reach, with its prompt."""
        reasons = self._controls.is_likely_to_reason(self.prompt.tokens)
        budget = self.request.max_tokens + reasons * self.request.reasoning_tokens
        return len(self.prompt.tokens) + min(budget, self._room or budget)

    @property
    def forced(self) -> int | None:
        """The token that must come next, while reasoning that ran over its budget is closed."""
        return self._closing[0] if self._closing else None

    def add(self, token: int) -> None:
        self.finished = token in self._controls.ends
        self._tracker.add(token, markup=self.finished or bool(self._closing))
        del self._closing[:1]
        if not self.finished:
            self._keep_to_budgets()

    def keep(self, token: int) -> None:
        """Add a given token, and use up the random number that would have drawn it."""
        self.random.random()
        self.add(token)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. What follows is drawn with new random numbers."""
        kept = self.tokens[:length]
        self._begin()
        for token in kept:
            self.add(token)
        for noted in self.readings.values():
            for steps in noted.values() if isinstance(noted, dict) else [noted]:
                del steps[length:]
        self.rewinds += 1

    def lead_in(self, reasoning: Sequence[int] = ()) -> list[int]:
        """The tokens that come before an answer: this reasoning, and the tags that it needs."""
        tracker = self._controls.follow(self.prompt.tokens)
        if reasoning and (opening := tracker.opening()) is not None:
            for token in (*opening, *reasoning):
                tracker.add(token)
        return tracker.tokens + ([] if tracker.phase is Phase.ANSWER else tracker.closing())

    def response(self) -> Response:
        split = self._tracker.split()
        details: dict[str, Any] = {"rendered_prompt": self.prompt.text}
        if not self.request.sampling.greedy:
            details["seed"] = seed_for(self.request)
        if self.reasoning_cut:
            details["reasoning_cut"] = True
        if self.rewinds:
            details["rewinds"] = self.rewinds
        dial = None
        if readings := self.readings.get("dial"):
            steps = zip(readings, self.phases, strict=True)
            dial = tuple(round(reading, 4) for reading, phase in steps if phase is Phase.ANSWER)
        return Response(
            split.answer,
            split.reasoning,
            self.truncated,
            len(self.tokens),
            dial=dial,
            details=details,
            token_ids=array("i", self.tokens),
        )

    def _keep_to_budgets(self) -> None:
        written, answered = len(self.tokens), self._tracker.answer_length
        overthinking = (
            not self._closing
            and self._tracker.phase is not Phase.ANSWER
            and written - answered >= self.request.reasoning_tokens
        )
        if overthinking and not self.reasoning_cut:
            self._closing, self.reasoning_cut = self._tracker.closing(), True
        elif overthinking:  # it went back to reasoning after being stopped
            self.finished = self.truncated = True
        if answered >= self.request.max_tokens or written in (self._room, self.request.most_tokens):
            self.finished = self.truncated = True
