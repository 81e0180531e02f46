"""From a request to the token ids of its prompt."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from emdash_guard.errors import RequestError
from emdash_guard.model.exchange import Request

PINNED_DATE = datetime(2025, 8, 5)
# Templates that print today's date would make another prompt every day. A function cannot be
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
