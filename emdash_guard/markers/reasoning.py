"""How models mark their reasoning, and telling it from the answer in decoded text.

The decode loop and the guard read the same table, so a new format is one row of FORMATS.
"""

import re
from collections.abc import Container
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning between two tags. Each may be one token, or be spelled out in several."""

    opens: str
    closes: str
    label: str = ""
    """What follows the opening tag, and is no part of the reasoning."""
    gap: str = ""
    """What the model's template puts between the closing tag and the answer."""
    around_answer: tuple[tuple[str, str], ...] = ()
    """Pairs of tags in which the answer may come."""

    @property
    def ending(self) -> str:
        """The text that is forced to end the reasoning when it reaches its token limit."""
        return f"\n{self.closes}{self.gap}"


_XML_ANSWER = (("<answer>", "</answer>"), ("<response>", "</response>"))
_COHERE_ANSWER = (("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>"))

FORMATS = (
    # Qwen, DeepSeek, SmolLM3, GLM, Kimi K2, OLMo, Hunyuan, ERNIE, Granite and most others
    ReasoningFormat("<think>", "</think>", gap="\n\n", around_answer=_XML_ANSWER),
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningFormat("<|channel>", "<channel|>", label="thought"),  # Gemma 4
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>", around_answer=_COHERE_ANSWER),
    ReasoningFormat("◁think▷", "◁/think▷"),  # Kimi-VL
    ReasoningFormat(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        around_answer=(("<|open|>response<|sep|>", "<|close|>response<|sep|>"),),
    ),
    ReasoningFormat("<mm:think>", "</mm:think>"),  # MiniMax M3
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningFormat("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),  # PLaMo
    ReasoningFormat(  # OpenThinker
        "<|begin_of_thought|>",
        "<|end_of_thought|>",
        around_answer=(("<|begin_of_solution|>", "<|end_of_solution|>"),),
    ),
    # Written by gateways, and by models that a prompt asks to think.
    ReasoningFormat("<thinking>", "</thinking>", around_answer=_XML_ANSWER),
    ReasoningFormat("<thought>", "</thought>"),
    ReasoningFormat("<reasoning>", "</reasoning>", around_answer=_XML_ANSWER),
)


class Harmony:
    """gpt-oss's messages, `<|start|>role<|channel|>name<|message|>text<|end|>`.

    The reader gets the final channel, and any commentary that is addressed to no tool.
    """

    START, CHANNEL, MESSAGE, END = TAGS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
    ENDS_OF_TURN = ("<|return|>", "<|call|>")
    FINAL = "final"
    ANSWER_CHANNELS = (FINAL, "commentary")
    NEXT_MESSAGE = f"{END}{START}assistant"
    ENDING = f"{NEXT_MESSAGE}{CHANNEL}{FINAL}{MESSAGE}"

    @classmethod
    def is_answer(cls, header: str) -> bool:
        channel = header.rpartition(cls.CHANNEL)[2].lstrip()
        return channel.startswith(cls.ANSWER_CHANNELS) and "=" not in header


def _any_of(*tags: str) -> str:
    return f"(?:{'|'.join(map(re.escape, tags))})"


FORMAT_OF = {tag: one for one in FORMATS for tag in (one.opens, one.closes)}
TAG_PARTS = frozenset(part for tag in FORMAT_OF for part in re.findall(r"<\|\w+\|>", tag))
"""The special tokens that a spelled tag may be built from."""
_OPENING = re.compile(rf"\s*+({_any_of(*(one.opens for one in FORMATS))})")
_CLOSERS = tuple(one.closes for one in FORMATS)
# With no reasoning before it, `<answer>` is kept as part of the answer. Control tokens are always
# removed.
_CONTROL_PAIRS = tuple(pair for one in FORMATS for pair in one.around_answer if "|" in pair[0])

_HARMONY_START = re.compile(
    rf"\s*+(?:{_any_of(Harmony.START)}?(?:assistant)?{_any_of(Harmony.CHANNEL)}"
    rf"|(?:analysis|{Harmony.FINAL}){_any_of(Harmony.MESSAGE)})"
)
_HARMONY_END = re.compile(_any_of(Harmony.END, Harmony.START, *Harmony.ENDS_OF_TURN))

# With its control tokens dropped, harmony's channel names are glued to the text around them.
_ANALYSIS = re.compile(r"\s*+(?:assistant)?analysis")
_GLUED_ANALYSIS = re.compile(r"\s*+(?:assistant)?analysis(?=[A-Z\u3400-\u9fff])")
_FINAL = "assistantfinal"
_GLUED_FINAL = re.compile(r"\s*+assistantfinal(?=[^\sa-z?.,:])")

_CALL_TAGS = {
    **{
        f"<{name}>": f"</{name}>"
        for name in (
            *("tool_call", "tool_calls", "tool_use", "tool_response", "tool_result", "TOOLCALL"),
            *("function_call", "function_calls", "functioncall", "function_results"),
            *("seed:tool_call", "minimax:tool_call"),
        )
    },
    "<function=": "</function>",
    "[TOOL_CALLS]": "</s>",
    "<|python_tag|>": "<|eom_id|>",
    "<|tool_call|>": "<|/tool_call|>",
    "<|tool_call>": "<tool_call|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",
    "<|START_ACTION|>": "<|END_ACTION|>",
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",
    '<details type="tool_calls"': "</details>",
    '<details type="code_interpreter"': "</details>",
}
"""What opens and closes a call of a tool, or its result, where a server left it in the text."""
# Chat front ends fold reasoning away in HTML.
_THOUGHT_TAGS = {one.opens: one.closes for one in FORMATS} | {
    '<details type="reasoning"': "</details>"
}
ASIDE_TAGS = _CALL_TAGS | _THOUGHT_TAGS
"""What opens and closes each kind of text that is no part of the answer."""
_ASIDE = re.compile(_any_of(*ASIDE_TAGS))

_OPEN_QUOTE = re.compile(r"(?:[“‘「(]|(?:^|[\s(])(?:[`\"']|\*\*?))\Z")
_MID_SENTENCE = re.compile(r"[^\s.!?。] \Z")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:)]")
# A rollout that was decoded whole names the speaker on each side of a tool's result.
_SPEAKER_LINE = re.compile(r"\A\s*+(?:user|assistant|tool)\n")
_LINE_END = re.compile(r"$", re.MULTILINE)


@dataclass(frozen=True)
class Split:
    reasoning: str
    answer: str
    """Empty when the text never got past its reasoning."""
    calls_a_tool: bool = field(default=False, compare=False)


def split_reply(text: str, *, starts_in_reasoning: bool = False) -> Split:
    """Like `split_reasoning`, but also takes out later blocks of reasoning, and calls of tools."""
    first = split_reasoning(text, starts_in_reasoning=starts_in_reasoning)
    text, kept, thoughts = first.answer, [], [first.reasoning]
    at = searched = fences = 0
    calls_a_tool = False
    while tag := _ASIDE.search(text, searched):
        fences += text.count("```", searched, tag.start())
        searched = tag.end()
        if fences % 2 or is_quoted(text, *tag.span()):
            continue
        closer = _CALL_TAGS.get(tag[0]) or _THOUGHT_TAGS[tag[0]]
        close = text.find(closer, tag.end())
        end = len(text) if close < 0 else close + len(closer)
        # "It writes <think>a</think> first" talks about the tags, and so may a tag left open.
        in_a_sentence = _MID_SENTENCE.search(text[max(tag.start() - 2, at) : tag.start()])
        is_named = _SENTENCE_GOES_ON.match(text, tag.end()) and tag[0].endswith((">", "]"))
        if (close < 0 and is_named) or (
            in_a_sentence and (close < 0 or is_named or _SENTENCE_GOES_ON.match(text, end))
        ):
            if close < 0:
                searched = _LINE_END.search(text, searched).end()  # type: ignore[union-attr]
            continue
        kept.append(text[at : tag.start()])
        if tag[0] in _CALL_TAGS:
            calls_a_tool = True
        else:
            thoughts.append(text[tag.end() : end].removesuffix(closer).strip())
        at = searched = end
    if not kept:
        return first
    pieces = [_SPEAKER_LINE.sub("", piece).strip() for piece in [*kept, text[at:]]]
    answer = "\n\n".join(filter(None, pieces))
    return Split("\n".join(filter(None, thoughts)), answer, calls_a_tool)


def split_reasoning(text: str, *, starts_in_reasoning: bool = False) -> Split:
    """Separate the reasoning from the answer. Text with no reasoning is all answer.

    `starts_in_reasoning` says that the prompt left the reasoning open.
    """
    if _HARMONY_START.match(text) or (starts_in_reasoning and Harmony.NEXT_MESSAGE in text):
        return _split_harmony(text)
    if _OPENING.match(text):
        return _split_tagged(text)
    if analysis := _ANALYSIS.match(text):
        final = _find_used(text, _FINAL)
        if final >= 0 or _GLUED_ANALYSIS.match(text):
            return _cut(text, analysis.end(), final, _FINAL)
    if final_only := _GLUED_FINAL.match(text):
        return Split("", text[final_only.end() :].strip())
    return _split_left_open(text) if starts_in_reasoning else _split_unopened(text)


def left_open(prompt: str) -> ReasoningFormat | None:
    """The format whose opening tag ends this prompt, or None."""
    prompt = prompt.rstrip()
    return next(
        (one for one in FORMATS if prompt.endswith((one.opens, one.opens + one.label))), None
    )


def token_tags(tokens: Container[str]) -> tuple[str, ...]:
    """The tags of each format whose opening and closing tags are both among these tokens."""
    if all(tag in tokens for tag in Harmony.TAGS):
        return Harmony.TAGS
    whole = [one for one in FORMATS if one.opens in tokens and one.closes in tokens]
    return tuple(tag for one in whole for tag in (one.opens, one.closes))


def is_quoted(text: str, start: int, end: int) -> bool:
    """Whether the tag at this place is set off as a quotation."""
    before = text[max(start - 3, 0) : start]
    in_backticks = before.endswith("`") and text[end : end + 1] == "`" and "```" not in before
    return in_backticks or bool(_OPEN_QUOTE.search(before))


def unwrapped(answer: str, closer: str = "") -> str:
    """The answer without the tags that it came in. `closer` is the tag that ended the reasoning."""
    for opens, closes in FORMAT_OF[closer].around_answer if closer in FORMAT_OF else _CONTROL_PAIRS:
        bare = answer.strip()
        if bare.startswith(opens) or ((opens, closes) in _CONTROL_PAIRS and bare.endswith(closes)):
            inside, _, after = bare.removeprefix(opens).partition(closes)
            return (inside if (opens, closes) in _CONTROL_PAIRS else inside + after).strip()
    return answer


def _cut(text: str, start: int, at: int, closer: str) -> Split:
    if at < 0:
        return Split(text[start:].strip(), "")
    return Split(text[start:at].strip(), unwrapped(text[at + len(closer) :].strip(), closer))


def _split_tagged(text: str) -> Split:
    thoughts, at, closer = [], 0, ""
    while opening := _OPENING.match(text, at):
        form = FORMAT_OF[opening[1]]
        close, closer = _find_close(text, form, opening.end()), form.closes
        end = len(text) if close < 0 else close
        thoughts.append(text[opening.end() : end].removeprefix(form.label))
        at = min(end + len(closer), len(text))
    return Split("\n".join(thoughts).strip(), unwrapped(text[at:].strip(), closer))


def _split_left_open(text: str) -> Split:
    closes = [(at, one.closes) for one in FORMATS if (at := _find_close(text, one, 0)) >= 0]
    return _cut(text, 0, *min(closes, default=(_find_used(text, _FINAL), _FINAL)))


def _split_unopened(text: str) -> Split:
    """Some templates open the reasoning themselves, and a log does not say so."""
    for close, closer in sorted((_find_used(text, tag), tag) for tag in _CLOSERS if tag in text):
        in_a_fence = text.count("```", 0, close) % 2
        if close >= 0 and not in_a_fence and FORMAT_OF[closer].opens not in text[:close]:
            return _cut(text, 0, close, closer)
    close = _find_used(text, Harmony.NEXT_MESSAGE)
    if close >= 0 and Harmony.CHANNEL not in text[:close]:
        return _split_harmony(text)
    return Split("", unwrapped(text))


def _split_harmony(text: str) -> Split:
    reasoning, answer = [], []
    for message in _HARMONY_END.split(text):
        header, found, body = message.partition(Harmony.MESSAGE)
        if found and Harmony.is_answer(header):
            answer.append(body)
        elif found:
            reasoning.append(body)
        elif not reasoning and Harmony.CHANNEL not in header:  # Its header was in the prompt.
            reasoning.append(header)
    return Split("\n".join(reasoning).strip(), "\n".join(answer).strip())


def _find_close(text: str, form: ReasoningFormat, start: int) -> int:
    """Where reasoning that is known to be open ends, or -1. It may talk about its own tag."""
    first = text.find(form.closes, start)
    while first >= 0 and is_quoted(text, first, first + len(form.closes)):
        first = text.find(form.closes, first + 1)
    if first < 0:
        return -1
    # A tag in the middle of a sentence is taken for a mention only if a clearer one follows.
    again = text.find(form.opens, first)
    return max(first, _find_used(text, form.closes, first, len(text) if again < 0 else again))


def _find_used(text: str, tag: str, start: int = 0, limit: int | None = None) -> int:
    """Where the tag is first used rather than talked about, or -1."""
    at = text.find(tag, start, limit)
    while at >= 0:
        end = at + len(tag)
        if not (_is_a_word(text, at, end) or is_quoted(text, at, end)):
            break
        at = text.find(tag, end, limit)
    return at


def _is_a_word(text: str, start: int, end: int) -> bool:
    """Whether the tag at this place stands in a sentence, as a word would."""
    after_a_word = _MID_SENTENCE.search(text[max(start - 2, 0) : start])
    return bool(after_a_word) and text[end : end + 1] in " .,:;?!)"
