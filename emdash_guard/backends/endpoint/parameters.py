"""The parameters of a request, adapted to what one server accepts."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from emdash_guard.backends.endpoint.replies import ErrorBody
from emdash_guard.errors import RequestError
from emdash_guard.model.digests import effective, seed_for
from emdash_guard.model.request import Request, Sampling

SERVER_SAMPLING = "--emdash-server-sampling"
# OpenAI's API lacks these. They are sent even when neutral, or the model's defaults would apply.
_EXTRAS = ("top_k", "min_p", "repetition_penalty")
SAMPLING = ("temperature", "top_p", *_EXTRAS)
# llama-server reads the penalty under this name alone, and may be behind a proxy that hides it.
_PENALTY_ALIAS = "repeat_penalty"
_EFFORT, _TEMPLATE = "reasoning_effort", "chat_template_kwargs"
_EFFORTS = ("none", "minimal", "low", "medium", "high")
_BELOW_LOW = frozenset(_EFFORTS[:2])
_NEUTRAL = Sampling()
_ALWAYS_REASONS = re.compile(r"gpt[-_]?oss", re.IGNORECASE)
_ABOUT_REASONING = re.compile(r"reasoning|think|effort", re.IGNORECASE)
# Every field that `transformers serve` does not know is refused with these words.
_TRANSFORMERS_SERVE = "Unexpected fields in the request"
_OLLAMA = "fp_ollama"
# SGLang turns top-k off with -1 and refuses 0, whereas transformers refuses -1.
_ASKS_FOR_MINUS_ONE = re.compile(r"(?<![\w-])-1\b")
_IGNORED_BY_ANTHROPIC = frozenset({"seed", _EFFORT, _TEMPLATE})


@dataclass(frozen=True)
class Dialect:
    """What a server is known to refuse. The first request sends everything.

    Only a parameter that would change nothing is ever left out. One that the suite set is an
    error if the server refuses it.
    """

    server_sampling: bool = False
    refused: frozenset[str] = frozenset()
    refused_efforts: frozenset[str] = frozenset()
    in_generation_config: bool = False
    top_k_off: int = 0

    @classmethod
    def of(cls, model: str, server_sampling: bool) -> "Dialect":
        efforts = _BELOW_LOW if _ALWAYS_REASONS.search(model) else frozenset()
        return cls(server_sampling, refused_efforts=efforts)

    def __or__(self, other: "Dialect") -> "Dialect":
        return Dialect(
            self.server_sampling,
            self.refused | other.refused,
            self.refused_efforts | other.refused_efforts,
            self.in_generation_config or other.in_generation_config,
            min(self.top_k_off, other.top_k_off),
        )

    def body(self, request: Request, budget: int) -> dict[str, Any]:
        """Everything but the model, the prompt and the steering."""
        renamed = "max_tokens" in self.refused and request.format == "chat"
        body: dict[str, Any] = {"max_completion_tokens" if renamed else "max_tokens": budget}
        if not self.server_sampling:
            body |= self._sampling(request)
        if request.format == "chat":
            body |= self._reasoning(request)
        unsent = self.refused & _dispensable(request)
        return {name: value for name, value in body.items() if name not in unsent}

    def after(self, request: Request, sent: dict[str, Any], error: ErrorBody) -> "Dialect":
        """The dialect to try next, given the error with which the server refused `sent`."""
        blamed = error.blames(sent)
        if _TRANSFORMERS_SERVE in error.text and blamed & set(_EXTRAS):
            return replace(self, in_generation_config=True)
        if "top_k" in blamed and sent["top_k"] == 0 and _ASKS_FOR_MINUS_ONE.search(error.text):
            return replace(self, top_k_off=-1)
        renames = error.no_such_field or error.mentions("max_completion_tokens")
        if renames and "max_tokens" in blamed and not error.too_large(sent["max_tokens"]):
            return self._without(["max_tokens"])
        if error.mentions("enable_thinking"):
            blamed.add(_TEMPLATE)
        spare = blamed & _dispensable(request)
        if spare - {_EFFORT} or error.no_such_field:
            return self._without(spare)
        hinted = not (blamed or error.about_budget) and _ABOUT_REASONING.search(error.text)
        if _EFFORT not in sent or _thinks(request) or not (_EFFORT in blamed or hinted):
            return self
        # A model that must reason may refuse `enable_thinking: false` even at a higher effort.
        if hinted and sent[_EFFORT] != "none" and _TEMPLATE in sent.keys() & _dispensable(request):
            return self._without([_TEMPLATE])
        # Few servers know `minimal`, and some read an unknown effort as their default.
        passed_over = set() if error.mentions("minimal") else {"minimal"}
        refused = self.refused_efforts | passed_over | {sent[_EFFORT]}
        if refused >= set(_EFFORTS):
            return self._without([_EFFORT])
        return replace(self, refused_efforts=refused)

    def guesses(self, request: Request) -> Iterator["Dialect"]:
        """What to try, the smallest change first, when a refusal gives no hint."""
        spare, thinking = _dispensable(request), Dialect(refused_efforts=_BELOW_LOW)
        standard = self._without(spare & {*_EXTRAS, _PENALTY_ALIAS, _TEMPLATE})
        tried = [self.body(request, 1)]
        for guess in (self | thinking, standard, standard | thinking, self._without(spare)):
            if (body := guess.body(request, 1)) not in tried:
                tried.append(body)
                yield guess

    @property
    def refused_parameters(self) -> list[str]:
        return sorted(self.refused - {_PENALTY_ALIAS})

    def notes(self) -> Iterator[str]:
        if self.server_sampling:
            yield f"No sampling parameter was sent ({SERVER_SAMPLING}): the server's own applied."
        if unsent := [name for name in self.refused_parameters if name != "max_tokens"]:
            yield f"The server refused {', '.join(unsent)}, so its own defaults applied."

    def _without(self, names: Iterable[str]) -> "Dialect":
        return replace(self, refused=self.refused.union(names))

    def _sampling(self, request: Request) -> dict[str, Any]:
        sampling = effective(request.sampling)
        body: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        extras = {name: getattr(sampling, name) for name in _EXTRAS}
        if self.in_generation_config:
            # Without do_sample, this server decodes greedily at any temperature.
            body["generation_config"] = json.dumps({"do_sample": not sampling.greedy, **extras})
        else:
            body |= extras | {_PENALTY_ALIAS: sampling.repetition_penalty}
            body["top_k"] = sampling.top_k or self.top_k_off
        return body if sampling.greedy else body | {"seed": seed_for(request)}

    def _reasoning(self, request: Request) -> dict[str, Any]:
        own = dict(request.template_args)
        if request.reasoning_effort == "default":
            return {_TEMPLATE: own} if own else {}
        thinks = _thinks(request)
        template = {
            "enable_thinking": thinks,
            _EFFORT: request.reasoning_effort if thinks else "low",
        }
        template |= own
        if template["enable_thinking"] or thinks or _EFFORT in own:
            return {_EFFORT: template[_EFFORT], _TEMPLATE: template}
        least = next((effort for effort in _EFFORTS if effort not in self.refused_efforts), "high")
        return {_EFFORT: least, _TEMPLATE: template}


def expects_reasoning(request: Request, model: str) -> bool:
    asked = _thinks(request) or request.template_args.get("enable_thinking") is True
    return request.format == "chat" and (asked or bool(_ALWAYS_REASONS.search(model)))


def caveats(request: Request, sent: dict[str, Any], fingerprint: str | None) -> Iterator[str]:
    """Notes on each way in which the server did not run a request as the suite asked."""
    effort = sent.get(_EFFORT, "none")
    if effort != "none" and not _thinks(request) and not request.template_args:
        yield f"The server takes no reasoning effort below '{effort}', so that was sent."
    if fingerprint != _OLLAMA:
        return
    if sent.keys() & set(_EXTRAS):
        yield f"ollama ignores {', '.join(_EXTRAS)}: the Modelfile's values or its own applied."
    if request.template_args:
        yield "ollama ignores template_args."


def require_untemplated(request: Request, fingerprint: str | None) -> None:
    if request.format == "raw" and fingerprint == _OLLAMA:
        raise RequestError(
            "ollama puts a raw prompt into the model's chat template, so it cannot run a test "
            'with `format: raw`. Leave the shipped ones out with -k "not raw".'
        )


def applied_by_anthropic(request: Request, sent: dict[str, Any]) -> dict[str, Any]:
    """The parameters that Anthropic really applies. Its endpoint silently ignores some."""
    if _thinks(request) or request.template_args:
        raise RequestError(
            "Anthropic's endpoint ignores reasoning_effort and template_args, so this test would "
            "not run in the mode that it names. Leave them out to gate the model's own mode."
        )
    applied = {name: value for name, value in sent.items() if name not in _IGNORED_BY_ANTHROPIC}
    return applied | {"temperature": 1.0} if sent.get("temperature", 0) > 1 else applied


def _thinks(request: Request) -> bool:
    return request.reasoning_effort not in (None, "none", "default")


def _dispensable(request: Request) -> set[str]:
    """The parameters that can be left out without changing what the request asks for."""
    sampling = effective(request.sampling)
    names = {n for n in ("top_p", *_EXTRAS) if getattr(sampling, n) == getattr(_NEUTRAL, n)}
    names |= {"seed", _PENALTY_ALIAS}
    if not _thinks(request):
        names.add(_EFFORT)
    if not request.template_args:
        names.add(_TEMPLATE)
    return names
