"""Rendering prompts, and telling reasoning from the answer while generating."""

import pytest
from tokenizers.processors import TemplateProcessing

from emdash_guard.errors import RequestError
from emdash_guard.model.phases import Dialect, Phase
from emdash_guard.model.rendering import render
from emdash_guard.model.rows import Row
from tests.support.asking import ask
from tests.support.tiny_models import tiny_tokenizer

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def write(architecture, *texts, **settings):
    """A row whose model writes the first text, and the next after each forced closing."""
    tokenizer, request = tiny_tokenizer(architecture), ask(**settings)
    row = Row(0, request, render(tokenizer, request), Dialect(tokenizer), None)
    for text in texts:
        for token in tokenizer.encode(text):
            if row.finished or row.forced is not None:
                break
            row.add(token)
        while row.forced is not None:
            row.add(row.forced)
    return row, row.response(tokenizer), tokenizer.decode(row.tokens)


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


def test_gpt_oss_gets_a_pinned_date_and_low_effort():
    tokenizer = tiny_tokenizer("gpt_oss")
    assert "Current date: 2025-08-05\nReasoning: low" in render(tokenizer, ask()).text
    assert "Reasoning: low" in render(tokenizer, ask(reasoning_effort="none")).text
    assert "Reasoning: high" in render(tokenizer, ask(reasoning_effort="high")).text


def test_qwen_thinks_only_when_asked():
    tokenizer = tiny_tokenizer("qwen3")
    assert render(tokenizer, ask()).text.endswith("</think>\n\n")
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
