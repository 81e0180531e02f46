import random
import re
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from emdash_guard.errors import SteeringError
from emdash_guard.markers.dashes import any_prose_dashes
from emdash_guard.markers.prose import Prose
from emdash_guard.markers.reasoning import FORMAT_OF, FORMATS
from emdash_guard.steering.guard.runner import Guard
from emdash_guard.steering.vocabulary import read_vocabulary
from tests.support.guard_gaps import escaped_dashes
from tests.support.tiny_models import tiny_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZERS = ["llama", "sentencepiece", SMOL, "openai-community/gpt2"]


def sentencepiece():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"—,-ab", "▁—", "--", "▁-"]
    merges = [("▁", "—"), ("-", "-"), ("▁", "-")]
    ids = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")


class Guarded:
    def __init__(self, name):
        if name == "sentencepiece":
            self.tokenizer = sentencepiece()
        elif name == "every format":
            self.tokenizer = tiny_tokenizer()
            self.tokenizer.add_tokens(list(FORMAT_OF), special_tokens=True)
        else:
            self.tokenizer = (AutoTokenizer.from_pretrained if "/" in name else tiny_tokenizer)(
                name
            )
        self.vocabulary = read_vocabulary(self.tokenizer)
        self.width = len(self.vocabulary.spellings) + 3
        self.guard = Guard(self.vocabulary, self.width, "cpu")
        self.banned = cache(lambda state: self.guard.banned(torch.tensor([state]))[0].numpy())

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def state(self, text, mode="ban", prompt=""):
        return torch.tensor([self.guard.start(mode, self.encode(prompt), self.encode(text))])

    def allowed(self, tokens, prompt=""):
        """The tokens that get through, when each banned one is dropped."""
        known = self.encode(prompt)
        state, exempt = self.guard.start("ban", known), self.guard.exemptions(known)
        for token in tokens:
            if not self.banned(state)[token] or self.guard.context(known).endswith(exempt):
                state = self.guard.after(state, token)
                known.append(token)
                yield token

    def can_write(self, text, prompt=""):
        return list(self.allowed(self.encode(text), prompt)) == self.encode(text)


guarded = cache(Guarded)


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


WRITABLE = [
    "a well-known, low\u2011cost, pre- and post-war idea",
    "- one\n  - two\n> - three\n1. four",
    "1990-1995, pages 10 - 20, 7.5 - 3 = 4.5, and -5 degrees",
    "above\n\n---\n\n- - -\nbelow",
    "| a | b |\n| --- | :-: |\n|---|--:|\n| - | 1 |",
    "```sh\ngit checkout -- f — x - y\n```\ndone",
    "1. ~~~\n   a -- b\n   ~~~\n",
    "````md\n```\na — b\n```\n—\n````",
    "コーヒー、日本語の文章。他停下，然后 甔 “quoted” … 5\u202fkm",
    "1990–1995, pp. 10–12, 9:00–15:00, $5–$10, **1.5–2**, 1990–present",
    "git push --force, -n 5 --dry-run (--all), ls -la\n--help\n- --quiet\n| --fast | x |",
    "`git checkout -- f`, `x - y`, ``a ` — b`` and ```i--``` too\n`a—b`\n```a—b```",
    "555\u20120100",
    "R&D; a &amp; b\n├── src",
    "See https://a.org/my--page?a=1&mdas=2, www.a--b.org, xn--bcher-kva.de and [it](#a--b).",
    "https://en.wikipedia.org/wiki/Michelson–Morley_experiment",
    "Low: –5°C, down to –12, between –3 and –8 (–1.5), or –2, –4\n–7 at night",
    "Use **--force**, *--all*, --3way or “--yes”. A --> B, x<--y, <!-- note -->",
    "-----BEGIN PUBLIC KEY-----\nMIIB\n-----END PUBLIC KEY-----",
    "--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n-old — text - here\n+new -- text\n same—line\n",
    "2x - 3, $20 - $5, x - y, f(x) - g(x), (a + b) - c\n$x - y = 3$\nprofit = price - cost",
    "Price - 5 dollars. Step 1 - Mix. 9am–5pm, Monday–Friday, 1990 – 1995, €5–€10, 5 °C – 9 °C",
    "Москва — столица.\nЭто — мой дом.",
]
BANNED = [
    *("a—and", "a — b", "a.—", "他停下——", "a – b", "a―b", "a⸺b", "a﹘b", "待って──"),
    *("a--b", "a -- b", "a - b", "a\xa0-\xa0b", "It's - no", "**Term** - next", "I - no"),
    *("a &mdash; b", "&#8212;", "&#x2014;", "&#151;", "a&nbsp;-&nbsp;b"),
    *("```\ncode\n```\na—b", "```a``` b\nc—d", "```a``` b—c", "~~~a—b~"),
    *("1990––1", "1990—1", "In 1999—and", "a --\n", "a ---b", "a--b", "a;--b"),
    *("`a`—b", "`a` - b", "``a`b`` c—d", "a `b\nc—d", "`a` `b` c—d"),
    *("— Hi", "Hi\n— there", "See https://a.org—now", "x = 1—so", "x = 1\nand - so"),
    *("Москва\nso—be it", "@@ -1 +1 @@\n-a\n\nSo—be it", "it rained – again", "cold–wet"),
    *("a \u2012 b", "a ─ b", "a----b", "a &amp;mdash; b", "&amp;amp;#8212;", "Hi\n\n\tSo—be it."),
]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_what_stays_writable(name):
    assert [text for text in WRITABLE if not guarded(name).can_write(text)] == []


@pytest.mark.parametrize("name", TOKENIZERS)
def test_what_is_banned(name):
    assert [text for text in BANNED if guarded(name).can_write(text)] == []


def test_byte_pieces_are_banned_only_where_they_finish_a_dash():
    smol = guarded(SMOL)
    assert smol.tokenizer.decode([321, 238]) == "—"
    assert list(smol.allowed([321, 238])) == [321]
    assert list(smol.allowed([238])) == [238]


HARMONY = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>a—b<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "prompt", "response", "writable"),
    [
        ("qwen3", "", "\n<think>a—b</think>c", True),
        ("qwen3", "", "<think>a</think>b—c", False),
        ("qwen3", "", "It is <think> a—b", False),
        ("qwen3", "<|im_start|>assistant\n<think>\n", "a—b", True),
        ("qwen3", "<|im_start|>assistant\n<think>\n\n</think>\n\n", "a—b", False),
        ("qwen3", "<think>\n```\n<|im_end|><|im_start|>assistant\n", "a—b", False),
        ("qwen3", "", 'Ok.\n<tool_call>"a—b"</tool_call>', True),
        ("qwen3", "", "<tool_call></tool_call>a—b", False),
        ("qwen3", "", "Hi <tool_call> a—b", False),
        ("qwen3", "", "Hi <tool_call>a—b", False),
        ("qwen3", "", 'Hi <tool_call> {"a": "a—b"}', True),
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


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize(
    ("prompt", "response", "writable"),
    [
        ('Repeat: "Hope is a thing—with feathers"\n', "Hope is a thing—with feathers", True),
        ('Repeat "Wait—what?"\n', "She said: Wait—what?", True),
        ("Quote this: slow — but sure, fast - or not, up -- down\n", "slow — but sure", True),
        ("Quote this: slow — but sure, fast - or not, up -- down\n", "sure, fast - or not", True),
        ("Quote this: slow — but sure, fast - or not, up -- down\n", "not, up -- down", True),
        ('Repeat: "Hope is a thing—with feathers"\n', "Hope is a bird—with wings", False),
        ("Do not write this: —\n", "Fine: —", False),
        ("Écris un dialogue.\n", "— Bonjour, dit-il.\n— Salut.", True),
        ("Write a scene in Spanish.\n", "—Hola —dijo ella—. ¿Vienes?", True),
        ("Write a scene in Spanish.\n", "Llovía—y mucho", False),
        ("Tell me of the French revolution.\n", "— Hello", False),
        ("Что такое язык Python?\n", "Python — язык.", True),
    ],
)
def test_a_prompt_lifts_the_ban_on_its_own_dashes_and_its_languages(
    name, prompt, response, writable
):
    assert guarded(name).can_write(response, prompt) == writable


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.opens)
def test_reasoning_is_left_alone_in_every_format(form):
    can_write, opens = guarded("every format").can_write, f"{form.opens}{form.label}\n"
    assert can_write(f"{opens}a—b{form.closes}c")
    assert can_write("a—b", prompt=opens)
    assert not can_write(f"{opens}```\n{form.closes}c—d")
    assert not can_write("a—b", prompt=opens + form.closes)


def probabilities_after(text, mode, **wanted):
    tiny = guarded("llama")
    logits = torch.full((1, tiny.width), -torch.inf)
    for piece, probability in wanted.items():
        logits[0, tiny.encode(piece)] = torch.tensor(probability).log()
    after = tiny.guard.apply(logits, tiny.state(text, mode)).softmax(-1)[0]
    return {tiny.tokenizer.decode([t]): round(float(after[t]), 4) for t in after.nonzero()[:, 0]}


@pytest.mark.parametrize(
    ("text", "mode", "dash", "expected"),
    [
        ("word", "redirect", "—", {",": 0.75, " the": 0.25}),
        ("(café)", "redirect", " —", {",": 0.75, " the": 0.25}),
        ("word", "redirect", "—and", {",": 0.75, " the": 0.25}),
        ("1990", "redirect", "–", {"–": 0.5, ",": 0.25, " the": 0.25}),
        ("1990", "redirect", "—", {",": 0.5, " the": 0.5}),
        ("word", "ban", "—", {",": 0.5, " the": 0.5}),
        *[(t, "redirect", "—", {",": 0.5, " the": 0.5}) for t in ("a,", "a ", "a!”", "", "日本")],
        ("```\nword", "redirect", "—", {"—": 0.5, ",": 0.25, " the": 0.25}),
    ],
)
def test_where_the_probability_goes(text, mode, dash, expected):
    assert probabilities_after(text, mode, **{dash: 0.5, ",": 0.25, " the": 0.25}) == expected


def test_a_row_with_only_banned_tokens_left_can_still_be_sampled():
    assert probabilities_after("word", "ban", **{"—": 1.0}) == {"—": 1.0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_batch_mixes_modes_and_leaves_unguarded_rows_untouched(dtype):
    tiny = guarded("llama")
    off = tiny.guard.advance(torch.tensor([tiny.guard.off]), torch.tensor(tiny.encode("a")))
    states = torch.cat([off, tiny.state("a", "ban"), tiny.state("a", "redirect")])
    logits = torch.randn(tiny.width, generator=torch.Generator().manual_seed(0)).to(dtype)
    after = tiny.guard.apply(logits.repeat(3, 1), states)
    [comma], [dash] = tiny.encode(","), tiny.encode("—")
    assert torch.equal(after[0], logits)
    assert after[1, comma] == logits[comma] < after[2, comma]
    assert after.softmax(-1)[1:, dash].tolist() == [0, 0]


WALKS = 300
FRAGMENTS = [
    *"---   \n\n\t\r|:>*+.,;&#`~()[]019ax—–―─├\xa0\u202f”日",
    *("--", " - ", " -- ", "---", "- ", "\n- ", "\n```", "```\n", "\n~~~", "1. ", "1999", " 10"),
    *("&mdash;", "&nbsp;", "&#45;", "www.", "](", " word", " word", "word", " — ", "| ", "\n\n"),
    *("5–", "$", " --x", "=", "`a`", "``", "\n"),
    *("\u2012", "&amp;", "mdash;", "----", "\u2011", "－"),
]


# The documented gaps.
@pytest.mark.parametrize(
    "text",
    [
        "It rained- again.",
        "It was 1999 - and it rained.",
        "The truth is – it rained.",
        "It rained \u2011 again.",
        "他停下－然后",
        "```text\nIt rained—again and again.\n```",
        r'{"reply": "It rained\u2014again."}',
    ],
)
def test_the_documented_gaps_are_counted_and_can_be_written(text):
    assert guarded("llama").can_write(text)
    assert len(any_prose_dashes(Prose(text).text)) == 1


def adversarial_walk(under, rng, suspects, byte_tokens, encode):
    tokens = []
    for fragment in rng.choices(FRAGMENTS, k=25):
        pieces = [byte_tokens[byte] for byte in fragment.encode() if byte in byte_tokens]
        tokens += rng.choices([encode(fragment), pieces, [rng.choice(suspects)]], [5, 3, 2])[0]
    return under.allowed(tokens)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_no_walk_writes_a_dash_wherever_it_is_cut_off(name, monkeypatch):
    # One more documented gap: to the guard, every fence holds code.
    monkeypatch.setattr("emdash_guard.markers.prose.is_prose", lambda *_: False)
    under, rng = guarded(name), random.Random(0)
    spellings = under.vocabulary.spellings
    suspects = [t for t, s in enumerate(spellings) if not re.search(b"[a-zA-Z]{2}", s)]
    byte_tokens = {s[0]: t for t, s in enumerate(spellings) if len(s) == 1}
    encode, cuts = cache(under.encode), 0
    for _ in range(WALKS):
        written = b""
        for token in adversarial_walk(under, rng, suspects, byte_tokens, encode):
            written += spellings[token]
            text, cuts = written.decode(errors="replace"), cuts + 1
            assert not escaped_dashes(text), repr(text)
    assert cuts > 15 * WALKS


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_step_can_be_captured_in_a_cuda_graph():
    tiny = guarded("llama")
    guard = Guard(tiny.vocabulary, tiny.width, "cuda")
    state, token = tiny.state("", "redirect").cuda(), torch.tensor(tiny.encode("a")).cuda()
    logits, graph = torch.zeros(1, tiny.width).cuda(), torch.cuda.CUDAGraph()
    guard.apply(logits.clone(), guard.advance(state, token))
    with torch.cuda.graph(graph):
        guard.apply(logits, guard.advance(state, token))
    graph.replay()
    expected = tiny.guard.apply(torch.zeros(1, tiny.width), tiny.state("a", "redirect"))
    torch.testing.assert_close(logits.cpu(), expected)
