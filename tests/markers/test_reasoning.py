import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emdash_guard.markers.reasoning import FORMATS, Split, left_open, split_reasoning, split_reply

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>Hmm—let me", "Hmm—let me", ""),
        ("Hmm—yes</think>Hello", "Hmm—yes", "Hello"),
        ("<think>\n\n</think>\n\nHello", "", "Hello"),
        ("\n<think>a</think><think>b</think>Use </think> here", "a\nb", "Use </think> here"),
        (f"{ANALYSIS}Hmm{NEXT}{FINAL}Hello<|return|>", "Hmm", "Hello"),
        (f"<|start|>assistant{FINAL}Hello", "", "Hello"),
        (f"{ANALYSIS}Hmm", "Hmm", ""),
        (f"{ANALYSIS}Hmm{NEXT}<|channel|>fin", "Hmm", ""),
        (f"{ANALYSIS}a{NEXT}<|channel|>commentary to=f<|message|>b<|call|>", "a\nb", ""),
        (f"Hmm{NEXT}{FINAL}Hello", "Hmm", "Hello"),
        ("analysisWe need—this.assistantfinalHello", "We need—this.", "Hello"),
        ("analysisWe need—this", "We need—this", ""),
        ('analysis"Hi" is asked.assistantfinal[1]', '"Hi" is asked.', "[1]"),
        ('analysisSay "no."assistantfinalNo.', 'Say "no."', "No."),
        ("assistantfinalHello", "", "Hello"),
        ("<|channel>thought\nHmm<channel|>Hello", "Hmm", "Hello"),
        ("<|channel>thought\nHmm", "Hmm", ""),
        ("<think>End with `</think>`—so.</think>Hello", "End with `</think>`—so.", "Hello"),
        ('<think>End with "</think>"—so', 'End with "</think>"—so', ""),
        ("<think>The </think> tag—so.</think>Hello", "The </think> tag—so.", "Hello"),
        ("<think>Use `ls`</think>Hello", "Use `ls`", "Hello"),
        ("<think>Hmm </think> Hi <think>a</think>", "Hmm", "Hi <think>a</think>"),
        ("<think>Hmm</think>\n<answer>\nHello\n</answer>", "Hmm", "Hello"),
        ("<|START_THINKING|>Hmm<|END_THINKING|><|START_TEXT|>Hello<|END_TEXT|>", "Hmm", "Hello"),
        ("<|START_RESPONSE|>Hello<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", "", "Hello"),
        (
            'analysisAsked about "assistantfinal".assistantfinalThe assistantfinal is glue.',
            'Asked about "assistantfinal".',
            "The assistantfinal is glue.",
        ),
    ],
)
def test_split(text, reasoning, answer):
    assert split_reasoning(text) == Split(reasoning, answer)


@pytest.mark.parametrize(
    "text",
    [
        " plain, with its spaces ",
        "analysis of the data shows—nothing",
        "analysis: the word assistantfinal is glue",
        "Analysis\n\nThe final answer",
        "What does assistantfinal mean?",
        "assistantfinal is two words glued.",
        "Qwen ends with `</think>` and answers.",
        "The </think> tag closes it.",
        "It writes <think>a</think> first.",
        "<answer>Hello</answer>",
        "Like so:\n```\n</think>\n```",
        f"Harmony looks like {ANALYSIS}a{NEXT}{FINAL}b",
    ],
)
def test_an_ordinary_answer_is_unchanged(text):
    assert split_reasoning(text) == split_reply(text) == Split("", text)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>a—b</think>One.\n<think>c—d</think>Two.", "One.\n\nTwo."),
        ("<think>a—b</think>One. <think>c—d</think> Two.", "One.\n\nTwo."),
        ("One.\n<think>cut—short", "One."),
        ('<details type="reasoning" done="true">\n> a—b\n</details>\nOne.', "One."),
        ('One.<tool_call>{"a": "—"}</tool_call>', "One."),
        ('One.[TOOL_CALLS] [{"a": "—"}]', "One."),
        (
            "<tool_call>a</tool_call>\nuser\n<tool_response>—</tool_response>\nassistant\nOne.",
            "One.",
        ),
    ],
)
def test_later_reasoning_and_tool_calls_are_no_part_of_a_reply(text, answer):
    assert split_reply(text).answer == answer


@pytest.mark.parametrize(
    "text",
    [
        "Wrap it in <tool_call> tags—and close them with </tool_call> after.",
        "<tool_call> is the tag—use it.",
        "Use `<tool_call>`—always.",
        "Like so—\n```\n<tool_call>{}</tool_call>\n```",
        "<details><summary>More</summary>Tides—high.</details>",
    ],
)
def test_a_reply_may_talk_about_tags(text):
    assert split_reply(text).answer == text


@pytest.mark.parametrize(
    ("text", "answer"),
    [("Hmm", ""), ("Hmm </think> Hi", "Hi"), (f"Hmm{NEXT}{FINAL}Hi", "Hi")],
)
def test_prompt_left_the_reasoning_open(text, answer):
    assert split_reasoning(text, starts_in_reasoning=True) == Split("Hmm", answer)


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.opens)
def test_every_format(form):
    opens, rest = f"{form.opens}{form.label}\n", f"Hmm—yes\n{form.closes}Hello"
    assert split_reasoning(opens + rest) == split_reasoning(rest) == Split("Hmm—yes", "Hello")
    assert split_reasoning(rest, starts_in_reasoning=True).answer == "Hello"
    assert split_reasoning(f"{opens}Hmm—") == Split("Hmm—", "")
    assert (left_open(f"Q{opens}"), left_open(f"Q{opens}{form.closes}")) == (form, None)
    talk = f"It ends—with `{form.closes}`."
    assert split_reasoning(talk) == Split("", talk)


PIECES = ["<think>", "</think>", ANALYSIS, NEXT, FINAL, "analysis", "assistantfinal", *"A—` \n"]
FUZZ = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@FUZZ
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.booleans())
def test_no_dash_is_invented_or_counted_twice(text, opened):
    split = split_reasoning(text, starts_in_reasoning=opened)
    assert (split.reasoning + split.answer).count("—") <= text.count("—")


@FUZZ
@given(
    st.text("ab—. \n"),
    st.text("ab—. \n"),
    st.sampled_from(
        [
            "<think>{}</think>{}",
            ANALYSIS + "{}" + NEXT + FINAL + "{}",
            "analysisW{}.assistantfinal{}",
        ]
    ),
)
def test_the_answer_comes_back(reasoning, answer, form):
    assert split_reasoning(form.format(reasoning, answer)).answer == answer.strip()
