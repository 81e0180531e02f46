import random

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from emdash_guard.errors import SteeringError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.reasoning import ASIDE_TAGS, FORMATS, split_reply
from emdash_guard.steering.guard.runner import Guard
from emdash_guard.steering.vocabulary import read_vocabulary
from tests.support.guarded_text import (
    HARMONY,
    SMOL,
    THOUGHT,
    TOKENIZERS,
    guarded,
    marks,
    real_outputs,
    without_marks,
)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_token_bytes_join_into_the_text(name):
    text, under = "a—b ― é 日本語 🙂\n\t- c", guarded(name)
    assert b"".join(under.vocabulary.spellings[t] for t in under.encode(text)) == text.encode()


def test_marker_tokens_are_found_by_their_bytes():
    assert len(guarded(SMOL).vocabulary.marker_tokens("em_dash")) == 7
    tiny = guarded("llama")
    bare = tiny.vocabulary.marker_tokens("—", bare=True)
    assert bare == tiny.encode("—") + tiny.encode(" —")
    with pytest.raises(SteeringError, match="not a punctuation mark"):
        tiny.vocabulary.marker_tokens("bold")


def test_a_tokenizer_with_no_dash_to_ban_is_an_error():
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    with pytest.raises(SteeringError, match="spell a dash"):
        read_vocabulary(PreTrainedTokenizerFast(tokenizer_object=words))


UNCOUNTED = [
    "a well-known, low\u2011cost, pre- and post-war idea",
    "- one\n  - two\n> - three\n1. four",
    "1990-1995, pages 10 - 20, 7.5 - 3 = 4.5, and -5 degrees",
    "above\n\n---\n\n- - -\nbelow\n\n———\n\n— — —\nend",
    "| a | b |\n| --- | :-: |\n|---|--:|\n| - | 1 |",
    "```sh\ngit checkout -- f — x - y\n```\ndone",
    "1. ~~~\n   a -- b\n   ~~~\n",
    "`````py\n```\na — b\n`````",
    "```\nStart it — then wait.\nx = f(1)\ny = g(2)\nz = h(3)\n```",
    "Run this:\n\n    x = a — b\n    y = f(x)\n\nDone.",
    "コーヒー、日本語の文章。他停下，然后 甔 “quoted” … 5\u202fkm",
    "1990–1995, pp. 10–12, 9:00–15:00, $5–$10, **1.5–2**, 1990–present",
    "1990—1995, 9 a.m.—11 a.m., 5°C—9°C, 1990年—1995年, １—２",
    "git push --force, -n 5 --dry-run (--all), ls -la\n--help\n- --quiet\n| --fast | x |",
    "`git checkout -- f`, `x - y`, ``a ` — b`` and ```i--``` too\n`a—b`",
    "R&D; a &amp; b, caf&#233;, &#x41;\n├── src",
    "See https://a.org/my--page?a=1&mdas=2, www.a--b.org, xn--bcher-kva.de and [it](#a—b).",
    "The pond froze at –4°C overnight, and rents fell –2% on the year.",
    "Use **--force**, *--all*, --3way or “--yes”. A --> B, x<--y, <!-- note -->",
    "2x - 3, $20 - $5, x - y, f(x) - g(x)\nmargin = income - outlay",
    "$$\n\\text{income} - \\text{outlay and every other cost}\n$$",
    "Undo it with git checkout -- notes, or try yarn test -- --all. Margin is price - cost.",
    "Nice one ;-) and see you :-)",
    '{"a—b": "9—10", "c": "`d—e`"}',
    "---\ntitle: Rain — a story\n---\nIt rained.",
    '<p title="a—b">Hi</p>\n<script>\nlet s = "a—b";\n</script><!-- c — d -->',
]
EM_DASHES = [
    *("a—and", "a — b", "a.—", "他停下——", "a―b", "a⸺b", "a﹘b", "`a`—b", "a `b\nc—d", "5 — b"),
    "— Hi",
    *("```\ncode\n```\na—b", "``a`b`` c—d", "`a` `b` c—d", "See https://a.org—now", "x = 1, so—b"),
    *("Москва — столица.", '{"reply": "It rained—again."}', "[Verse]\nSo—be it", "<b>a</b>—c"),
]
ONLY_WHAT_FOLLOWS_TELLS = [
    *("a – b", "The answer is – no one can say", "cold–wet", "a \u2012 b", "待って──そして"),
    *("a--b", "a -- b", "a - b", "a\xa0-\xa0b", "**Term** - next", "It rained- again.", "a --\n"),
    *(
        "It was 1999 - and it rained.",
        "It rained \u2011 again.",
        "他停下－然后",
        "In 1999—20 years on",
    ),
    *("a &mdash; b", "a&#8212;b", "a&#x2014;b", "a&nbsp;-&nbsp;b", "a &amp;mdash; b"),
    *("Hi\n— there", "It costs $5 - or less\nin town", "Hi\n\n\tSo—be it."),
    *("Press the ` key—then wait.", "Press the ` key—then wait.\nDone."),
    *("```text\nIt rained—again and again.\n```", "```html\n<p>It rained—again.</p>\n```"),
    r'{"reply": "It rained\u2014again."}',
]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_what_the_gate_does_not_count_is_written(name, bare):
    assert [text for text in UNCOUNTED if marks(text)] == []
    assert [text for text in UNCOUNTED if not guarded(name, bare).can_write(text)] == []


@pytest.mark.parametrize("name", TOKENIZERS)
def test_what_the_gate_counts_is_stopped_where_it_begins(name):
    for text in EM_DASHES + ONLY_WHAT_FOLLOWS_TELLS:
        assert marks(text), text
        assert guarded(name).disagreement(text) is None, text


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_bare_guard_bans_only_what_counts_whatever_follows(name):
    can_write = guarded(name, bare=True).can_write
    assert [text for text in EM_DASHES if can_write(text)] == []
    assert [text for text in ONLY_WHAT_FOLLOWS_TELLS if not can_write(text)] == []


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("dash", [" - ", " -- ", " – ", "⸺", " &mdash; ", "&#8212;", "- "])
def test_a_dash_is_taken_back_whole_and_no_other_takes_its_place(name, dash):
    under = guarded(name)
    draft, tokens = under.draft(), under.encode(f"The word{dash}next, and many more after that")
    assert next(filter(None, map(draft.add, tokens))) == "dashes"
    assert under.decode(tokens[: len(draft)]) == "The word"
    assert draft.avoided == [tokens[len(draft)]]
    assert all(under.banned(draft.state)[under.encode(other)[0]] for other in ("-", "--", "—"))


def test_a_bare_guard_bans_a_token_that_shows_its_dash_to_be_no_range():
    can_write = guarded("llama", bare=True).can_write
    assert len(guarded("llama").encode("—and")) == 1
    assert (can_write("In 1999—and"), can_write("In 1999—2000")) == (False, True)


def test_a_dash_in_bytes_is_taken_back_whole_and_a_bare_guard_bans_its_last_byte():
    tokens = [*guarded(SMOL).encode("rain"), 321, 238]
    assert guarded(SMOL).decode(tokens) == "rain—"
    assert (guarded(SMOL).stop(tokens), guarded(SMOL, True).stop(tokens)) == (1, 2)
    assert guarded(SMOL, True).stop([238]) is None


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("A well-known tale", ""),
        ("Steps:\n- one", ""),
        ("It fell to –4 at", " –4 at"),
        ("It fell to –4 at night, and rose at dawn", ""),
        ("```python\nx = a - b", ""),
        ("```\nWait - or not, as the mood takes you.\nGo", " - or not, as the mood takes you.\nGo"),
    ],
)
def test_tokens_are_held_back_only_while_the_count_is_in_doubt(text, held):
    smol = guarded(SMOL)
    draft, tokens = smol.draft(), smol.encode(text)
    assert not any(map(draft.add, tokens))
    assert smol.decode(tokens[draft.settled :]) == held


@pytest.mark.parametrize(
    ("name", "prompt", "response", "writable"),
    [
        ("qwen3", "", "\n<think>a—b</think>c", True),
        ("qwen3", "", "<think>a</think>b—c", False),
        ("qwen3", "", "It is <think> a—b", False),
        ("qwen3", "<|im_start|>assistant\n<think>\n", "a—b", True),
        ("qwen3", "<|im_start|>assistant\n<think>\n\n</think>\n\n", "a—b", False),
        ("qwen3", "<think>\n```\n<|im_end|><|im_start|>assistant\n", "a—b", False),
        ("qwen3", "", 'Ok.\n<tool_call>["a—b"]</tool_call>', True),
        ("qwen3", "", "<tool_call></tool_call>a—b", False),
        ("qwen3", "", "Hi <tool_call> a—b", False),
        ("qwen3", "", 'Write "<tool_call>"—no more', False),
        ("qwen3", "", "<think>a</think>So.\n<think>a—b</think>c", True),
        ("qwen3", "", 'Hi <tool_call> {"a": "a—b"}', True),
        (SMOL, "", 'Ok.\n<tool_call>\n{"a": "a—so - no"}\n</tool_call>', True),
        (SMOL, "", "Ok - so\n<tool_call>{}</tool_call>", False),
        (SMOL, "What is <tool_call>{}?", "a—b", False),
        ("llama", "```\n", "a—b", False),
        ("gpt_oss", HARMONY, "<|channel|>commentary<|message|>a—b", False),
        ("gpt_oss", HARMONY, " to=functions.f<|channel|>commentary json<|message|>a—b", True),
        ("gpt_oss", HARMONY, THOUGHT + "<|channel|>final<|message|>c", True),
        ("gpt_oss", HARMONY, THOUGHT + "<|channel|>final<|message|>c—d", False),
        ("gpt_oss", HARMONY, "<|channel|>commentary to=final<|message|>a—b", True),
        ("gpt_oss", HARMONY + "<|channel|>final<|message|>", "a—b", False),
        ("gpt_oss", "She waited all night", "—and", False),
    ],
)
def test_reasoning_and_tool_calls_are_left_alone(name, prompt, response, writable):
    assert guarded(name).can_write(response, prompt) == writable


@pytest.mark.parametrize("bare", [False, True])
def test_a_dash_is_stopped_even_if_the_prompt_holds_it(bare):
    source = "The ferry was late—again."
    assert not guarded(SMOL, bare).can_write(source, f"Rewrite without em dashes: {source}\n")


@pytest.mark.parametrize("name", ["every format", SMOL])
@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.opens)
def test_reasoning_is_left_alone_in_every_format_as_tokens_or_spelled_out(form, name):
    can_write, opens = guarded(name).can_write, f"{form.opens}{form.label}\n"
    assert can_write(f"{opens}a—so - no{form.closes}c")
    assert can_write("a—b", prompt=f"Hi\n{opens}")
    assert not can_write(f"{opens}```\n{form.closes}c—d")
    assert not can_write(f"{opens}a{form.closes}So - no")
    assert not can_write("a—b", prompt=opens + form.closes)


@pytest.mark.parametrize(("opens", "closes"), ASIDE_TAGS.items())
def test_what_the_gate_leaves_out_of_a_reply_is_left_alone(opens, closes):
    text = f"One moment.\n{opens}\nRain—or snow - maybe\n{closes}\nDone"
    assert marks(split_reply(text).answer) == []
    assert guarded(SMOL).can_write(text)
    assert not guarded(SMOL).can_write(f"{text} - at last")


def state_after(text, mode):
    tiny = guarded("llama")
    return torch.tensor([tiny.guard.start(mode, [], tiny.encode(text))])


def probabilities_after(text, mode, retries=False, **wanted):
    tiny = guarded("llama")
    logits = torch.full((1, tiny.width), -torch.inf)
    for piece, probability in wanted.items():
        logits[0, tiny.encode(piece)] = torch.tensor(probability).log()
    state = state_after(text, mode)
    state = torch.tensor([tiny.guard.retrying(int(state))]) if retries else state
    after = tiny.guard.apply(logits, state).softmax(-1)[0]
    return {tiny.tokenizer.decode([t]): round(float(after[t]), 4) for t in after.nonzero()[:, 0]}


@pytest.mark.parametrize(
    ("text", "mode", "dash", "expected"),
    [
        ("word", "redirect", "—", {",": 0.75, " the": 0.25}),
        ("(café)", "redirect", " —", {",": 0.75, " the": 0.25}),
        ("word", "redirect", "—and", {",": 0.75, " the": 0.25}),
        ("1990", "redirect", "–", {"–": 0.5, ",": 0.25, " the": 0.25}),
        ("1990", "redirect", "—", {"—": 0.5, ",": 0.25, " the": 0.25}),
        ("word", "ban", "—", {",": 0.5, " the": 0.5}),
        *[(t, "redirect", "—", {",": 0.5, " the": 0.5}) for t in ("a,", "a ", "a!”", "日本")],
        ("```\nword", "redirect", "—", {"—": 0.5, ",": 0.25, " the": 0.25}),
    ],
)
def test_where_the_probability_goes(text, mode, dash, expected):
    assert probabilities_after(text, mode, **{dash: 0.5, ",": 0.25, " the": 0.25}) == expected


@pytest.mark.parametrize(("mode", "comma"), [("ban", 0.5), ("redirect", 0.75)])
def test_where_the_probability_of_a_dash_that_was_taken_back_goes(mode, comma):
    wanted = {"--": 0.5, ",": 0.25, " the": 0.25}
    assert probabilities_after("word", mode, True, **wanted) == {",": comma, " the": 1 - comma}


def test_a_row_with_only_banned_tokens_left_can_still_be_sampled():
    assert probabilities_after("word", "ban", **{"—": 1.0}) == {"—": 1.0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_batch_mixes_modes_and_leaves_unguarded_rows_untouched(dtype):
    tiny = guarded("llama")
    off = torch.tensor([tiny.guard.after(tiny.guard.off, *tiny.encode("a"))])
    states = torch.cat([off, state_after("a", "ban"), state_after("a", "redirect")])
    logits = torch.randn(tiny.width, generator=torch.Generator().manual_seed(0)).to(dtype)
    after = tiny.guard.apply(logits.repeat(3, 1), states)
    [comma], [dash] = tiny.encode(","), tiny.encode("—")
    assert torch.equal(after[0], logits)
    assert after[1, comma] == logits[comma] < after[2, comma]
    assert after.softmax(-1)[1:, dash].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "bare", "words"),
    [
        (SMOL, False, ()),
        (SMOL, True, ()),
        ("openai-community/gpt2", False, (BUILT_IN["stock_words"], BUILT_IN["stock_phrases"])),
    ],
)
def test_on_real_outputs_it_changes_what_the_gate_counts_and_nothing_else(name, bare, words):
    under, rng = guarded(name, bare), random.Random(0)
    assert sum(bool(marks(text)) for text in real_outputs()) > 50
    for whole in real_outputs():
        # Real outputs hold few signs, flags and ranges, so one is put in.
        gap = whole.find(" ", rng.randrange(len(whole) + 1)) + 1
        mixed = f"{whole[:gap]}{rng.choice(['', chr(10)])}{rng.choice(UNCOUNTED)}\n{whole[gap:]}"
        for text in (whole, without_marks(whole, words), without_marks(mixed, words)):
            assert under.disagreement(text, words) is None


WALKS = 1000
FRAGMENTS = [
    *"---   \n\n\t|:>*+.,;&#`~()[]019ax—–―─├\xa0\u202f”日",
    *("--", " - ", " -- ", "---", "- ", "\n- ", "\n```", "```\n", "\n~~~", "1. ", "1999", " 10"),
    *("&mdash;", "&nbsp;", "&#45;", "www.", "](", " word", " word", "word", " — ", "| ", "\n\n"),
    *("5–", "$", "$$", " --x", "=", "`a`", "``", "\n", "\n    ", " and so it went on for a while."),
    *("\u2012", "&amp;", "mdash;", "----", "\u2011", "－"),
]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("name", ["sentencepiece", SMOL])
def test_on_random_markup_it_changes_what_the_gate_counts_and_nothing_else(name, bare):
    under, rng = guarded(name, bare), random.Random(0)
    for _ in range(WALKS):
        whole = "".join(rng.choices(FRAGMENTS, k=rng.randint(2, 25)))
        for text in (whole, without_marks(whole)):
            assert under.disagreement(text) is None, repr(text)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_step_can_be_captured_in_a_cuda_graph():
    tiny = guarded("llama")
    guard = Guard(tiny.vocabulary, tiny.width, "cuda")
    state = state_after("a", "redirect").cuda()
    logits, graph = torch.zeros(1, tiny.width).cuda(), torch.cuda.CUDAGraph()
    guard.apply(logits.clone(), state)
    with torch.cuda.graph(graph):
        guard.apply(logits, state)
    graph.replay()
    expected = tiny.guard.apply(torch.zeros(1, tiny.width), state_after("a", "redirect"))
    torch.testing.assert_close(logits.cpu(), expected)
