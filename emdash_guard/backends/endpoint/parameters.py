"""The body of a request, in the terms that one server takes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from emdash_guard.model.digests import effective, seed_for
from emdash_guard.model.exchange import Request, Sampling

# Outside OpenAI's API, yet sent even when neutral: a server fills gaps with the model's defaults.
_EXTRAS = ("top_k", "min_p", "repetition_penalty")
_NEUTRAL = Sampling()
_ALWAYS_REASONS = re.compile(r"gpt[-_]?oss", re.IGNORECASE)
_ABOUT_EFFORT = re.compile(r"reasoning[_ .]?effort|support thinking|think value", re.IGNORECASE)
# Every field that `transformers serve` does not know is refused with these words.
_TRANSFORMERS_SERVE = "Unexpected fields in the request"


class Parameters:
    """Starts by sending everything, and learns from refusals.

    Only a parameter that would change nothing is ever left out. One that the suite set is an
    error if the server refuses it.
    """

    def __init__(self, model: str, steering: Mapping[str, Any] | None = None) -> None:
        self._steering = {"vllm_xargs": steering} if steering else {}
        self.refused: set[str] = set()
        self._always_reasons = bool(_ALWAYS_REASONS.search(model))
        self._least_effort = "low" if self._always_reasons else "none"
        self._in_generation_config = False

    def expects_reasoning(self, request: Request) -> bool:
        asked = _thinks(request) or request.template_args.get("enable_thinking") is True
        return request.format == "chat" and (asked or self._always_reasons)

    def body(self, request: Request, budget: int) -> dict[str, Any]:
        """Everything but the model and the prompt."""
        sampling = effective(request.sampling)
        renamed = "max_tokens" in self.refused and request.format == "chat"
        body: dict[str, Any] = {
            "max_completion_tokens" if renamed else "max_tokens": budget,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **self._steering,
        }
        extras = {name: getattr(sampling, name) for name in _EXTRAS}
        if self._in_generation_config:
            # Without do_sample, this server decodes greedily at any temperature.
            body["generation_config"] = json.dumps({"do_sample": not sampling.greedy, **extras})
        else:
            body |= extras
        if not sampling.greedy:
            body["seed"] = seed_for(request)
        if request.format == "chat":
            body |= self._reasoning(request)
        unsent = self.refused & _dispensable(request)
        return {name: value for name, value in body.items() if name not in unsent}

    def learn(self, request: Request, sent: dict[str, Any], complaint: str) -> None:
        """Change later bodies, if the complaint about `sent` shows how."""
        named = {name for name in sent if re.search(rf"\b{name}\b", complaint)}
        if _TRANSFORMERS_SERVE in complaint and named & set(_EXTRAS):
            self._in_generation_config = True
        elif "max_tokens" in named and "max_completion_tokens" in complaint and "Use " in complaint:
            self.refused.add("max_tokens")
        elif "reasoning_effort" in sent and _ABOUT_EFFORT.search(complaint):
            if sent["reasoning_effort"] == "none":
                self._least_effort = "low"
            elif not _thinks(request):
                self.refused.add("reasoning_effort")
        else:
            self.refused |= named & _dispensable(request)

    def _reasoning(self, request: Request) -> dict[str, Any]:
        thinks = _thinks(request)
        template = {
            "enable_thinking": thinks,
            "reasoning_effort": request.reasoning_effort if thinks else "low",
            **request.template_args,
        }
        asked = thinks or template["enable_thinking"] or "reasoning_effort" in request.template_args
        effort = template["reasoning_effort"] if asked else self._least_effort
        return {"reasoning_effort": effort, "chat_template_kwargs": template}


def _thinks(request: Request) -> bool:
    return request.reasoning_effort not in (None, "none")


def _dispensable(request: Request) -> set[str]:
    sampling = effective(request.sampling)
    names = {n for n in ("top_p", *_EXTRAS) if getattr(sampling, n) == getattr(_NEUTRAL, n)}
    names.add("seed")
    if not _thinks(request):
        names.add("reasoning_effort")
    if not request.template_args:
        names.add("chat_template_kwargs")
    return names
