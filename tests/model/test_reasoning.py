"""Rendering prompts, and telling reasoning from the answer while generating."""

from functools import cache

import pytest
from tokenizers.processors import TemplateProcessing

from emdash_guard.errors import RequestError
from emdash_guard.markers.reasoning import FORMAT_OF, FORMATS
from emdash_guard.model.phases import ControlTokens, Phase
from emdash_guard.model.sequence import DecodingSequence, render
from tests.support.asking import ask
from tests.support.tiny_models import tiny_tokenizer

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def write(architecture, *texts, **settings):
    """A row whose model writes the first text, and the next after each forced closing."""
    tokenizer = tiny_tokenizer(architecture) if isinstance(architecture, str) else architecture
    request = ask(**settings)
    row = DecodingSequence(0, request, render(tokenizer, request), ControlTokens(tokenizer), None)
    for text in texts:
        for token in tokenizer.encode(text):
            if row.finished or row.forced is not None:
                break
            row.add(token)
        while row.forced is not None:
            row.add(row.forced)
    return row, row.response(), tokenizer.decode(row.tokens)


@pytest.mark.parametrize(
    ("architecture", "text", "reasoning", "answer"),
    [
        ("qwen3", "<think>Hmm—let me", "Hmm—let me", ""),
        ("qwen3", "Hmm—yes</think>Hello", "Hmm—yes", "Hello"),
        ("qwen3", "<think>\n\n</think>\n\nHello<|im_end|>", "", "Hello"),
        ("qwen3", "Use a <think> tag—so", "", "Use a <think> tag—so"),
        ("qwen3", "A—b: <think>c</think> d", "", "A—b: <think>c</think> d"),
        ("llama", "<think>Hmm—yes</think>Hello", "Hmm—yes", "Hello"),
        ("gpt_oss", f"{ANALYSIS}Hmm—yes{NEXT}{FINAL}Hello<|return|>", "Hmm—yes", "Hello"),
        ("gpt_oss", f"{ANALYSIS}The final—", "The final—", ""),
        ("gpt_oss", f"{FINAL}assistantfinal means", "", "assistantfinal means"),
        ("gpt_oss", "<|channel|>commentary to=final<|message|>{}<|call|>", "{}", ""),
    ],
)
def test_only_the_answer_is_the_answer(architecture, text, reasoning, answer):
    _, response, written = write(architecture, text, reasoning_effort="low")
    assert written == text
    assert (response.reasoning, response.answer) == (reasoning, answer)


@cache
def tokenizer_with(tags):
    tokenizer = tiny_tokenizer()
    if tags == "spelled":
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|open|>", "<|close|>", "<|sep|>"]})
    else:
        tokenizer.add_tokens(list(FORMAT_OF), special_tokens=tags == "special")
    return tokenizer


@pytest.mark.parametrize("tags", ["special", "added", "spelled"])
@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.opens)
def test_every_format_is_followed(form, tags):
    tokenizer, opens = tokenizer_with(tags), f"{form.opens}{form.label}\n"
    rest = f"Hmm—yes.{form.closes}Hello<|im_end|>"
    for prompt, text in [("Q", opens + rest), ("Q", rest), (f"Q{opens}", rest)]:
        row, response, _ = write(tokenizer, text, prompt=prompt, format="raw")
        assert (response.reasoning, response.answer) == ("Hmm—yes.", "Hello")
        answered = [t for t, p in zip(row.tokens, row.phases, strict=True) if p is Phase.ANSWER]
        assert tokenizer.decode(answered) == "Hello"
    assert write(tokenizer, f"{opens}Hmm—")[1].answer == ""
    talk = f"Use {form.opens} and {form.closes} here"
    assert write(tokenizer, talk)[1].answer.startswith("Use ")

    _, cut, written = write(
        tokenizer, opens + "x" * 99, "y" * 99, reasoning_tokens=50, max_tokens=40
    )
    assert written.endswith(f"x{form.ending}{'y' * 40}")
    assert (cut.answer, cut.details["reasoning_cut"]) == ("y" * 40, True)


def test_a_token_may_hold_the_end_of_a_tag_and_the_start_of_the_answer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([">So", ".</"])
    _, response, _ = write(tokenizer, "<think>So `</think>` ends it.</think>So<answer>")
    assert (response.reasoning, response.answer) == ("So `</think>` ends it.", "So<answer>")


@pytest.mark.parametrize(
    ("architecture", "effort", "budget"),
    [("llama", "low", 10), ("qwen3", None, 10), ("qwen3", "low", 110), ("gpt_oss", None, 110)],
)
def test_only_a_row_that_can_reason_is_expected_to(architecture, effort, budget):
    row = write(architecture, reasoning_effort=effort, max_tokens=10, reasoning_tokens=100)[0]
    assert row.expected_length == len(row.prompt.tokens) + budget


def test_a_prompt_may_open_the_reasoning():
    row, response, _ = write("qwen3", "Hmm—yes", prompt="Q <think>\n", format="raw")
    assert (row.phase, response.answer) == (Phase.REASONING, "")


@pytest.mark.parametrize(
    ("architecture", "thought", "expected"),
    [
        ("qwen3", "<think>xxxxxxxxx", "<think>xxxxx\n</think>\n\nyyy"),
        ("gpt_oss", f"{ANALYSIS}xxxxxxxxx", f"{ANALYSIS}xxx{NEXT}{FINAL}yyy"),
        ("gpt_oss", f"{ANALYSIS}x{NEXT}", f"{ANALYSIS}x{NEXT}{FINAL}yyy"),
    ],
)
def test_reasoning_is_closed_when_its_budget_is_spent(architecture, thought, expected):
    budgets = {"reasoning_tokens": 6, "max_tokens": 3, "reasoning_effort": "low"}
    row, response, written = write(architecture, thought, "yyyyyy", **budgets)
    assert written == expected
    assert (response.answer, row.finished, response.details["reasoning_cut"]) == ("yyy", True, True)


def test_a_model_that_goes_back_to_reasoning_is_stopped():
    row, response, _ = write("qwen3", "<think>xxxx", "<think>xxxx", reasoning_tokens=3)
    assert (row.finished, response.answer) == (True, "")


def test_gpt_oss_gets_a_pinned_date_and_its_own_effort():
    tokenizer = tiny_tokenizer("gpt_oss")
    assert "Current date: 2025-08-05\nReasoning: medium" in render(tokenizer, ask()).text
    assert "Reasoning: low" in render(tokenizer, ask(reasoning_effort="none")).text
    assert "Reasoning: high" in render(tokenizer, ask(reasoning_effort="high")).text


def test_qwen_is_free_to_think_unless_it_is_told_not_to():
    tokenizer = tiny_tokenizer("qwen3")
    assert "think" not in render(tokenizer, ask()).text
    assert render(tokenizer, ask(reasoning_effort="none")).text.endswith("</think>\n\n")
    assert "think" not in render(tokenizer, ask(reasoning_effort="low")).text
    assert "think" not in render(tokenizer, ask(template_args={"enable_thinking": True})).text
    with pytest.raises(RequestError, match="true or false"):
        render(tokenizer, ask(template_args={"enable_thinking": "false"}))


@pytest.mark.parametrize(
    "request_", [ask(), ask(format="raw"), ask("<|endoftext|>Hi", format="raw")]
)
def test_there_is_one_bos(request_):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = bos = "<|endoftext|>"
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
    )
    assert render(tokenizer, request_).tokens.count(tokenizer.bos_token_id) == 1


def test_a_base_model_asks_for_the_raw_format():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(RequestError, match="format: raw"):
        render(tokenizer, ask())


@pytest.mark.parametrize(
    "texts",
    [
        ["x" * 99 + "</think>" + "y" * 999],
        ["<think>" + "x" * 999, "y" * 999],
        ["x" * 99 + "</think>" + " " * 99 + "<think>" + "x" * 999, "y" * 999],
    ],
)
def test_a_row_never_writes_more_than_the_plan_allows(texts):
    row, response, _ = write("qwen3", *texts, max_tokens=100, reasoning_tokens=10)
    assert row.finished
    assert response.tokens <= row.request.most_tokens
