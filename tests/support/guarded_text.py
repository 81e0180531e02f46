"""Putting a given text through the guard, as if a model were writing it."""

import json
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.reasoning import FORMAT_OF
from emdash_guard.steering.guard.drafts import Draft, joined_words
from emdash_guard.steering.guard.runner import Guard
from emdash_guard.steering.vocabulary import read_vocabulary
from tests.support.tiny_models import tiny_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZERS = ["llama", "sentencepiece", SMOL, "openai-community/gpt2"]
HARMONY = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>a—b<|end|><|start|>assistant"


def sentencepiece():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"—,-ab", "▁—", "--", "▁-"]
    merges = [("▁", "—"), ("-", "-"), ("▁", "-")]
    ids = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")


@cache
def real_outputs():
    files = sorted((Path(__file__).parents[2] / "benchmarks" / "recorded").glob("*.jsonl"))
    return [json.loads(row)["response"] for file in files for row in file.read_bytes().splitlines()]


def marks(text, words=()):
    """What the gate counts."""
    document = Document(text)
    return sorted(span for one in (BUILT_IN["any_dash"], *words) for span in document.spans(one))


def without_marks(text, words=()):
    """The same text, with a comma in place of whatever the gate counts."""
    while spans := marks(text, words):
        for start, end in reversed(spans):
            text = f"{text[:start]},{text[end:]}"
    return text


class Guarded:
    def __init__(self, name, bare=False):
        if name == "sentencepiece":
            self.tokenizer = sentencepiece()
        elif name == "every format":
            self.tokenizer = tiny_tokenizer()
            self.tokenizer.add_tokens(list(FORMAT_OF), special_tokens=True)
        else:
            load = AutoTokenizer.from_pretrained if "/" in name else tiny_tokenizer
            self.tokenizer = load(name)
        self.vocabulary, self.bare = read_vocabulary(self.tokenizer), bare
        self.width = len(self.vocabulary.spellings) + 3
        self.guard = Guard(self.vocabulary, self.width, "cpu", bare=bare)
        self.banned = cache(lambda state: self.guard.banned(torch.tensor([state]))[0].numpy())

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens):
        return b"".join(map(self.vocabulary.spelling, tokens)).decode(errors="ignore")

    def draft(self, prompt="", words=(), **more):
        listed = _joined(tuple(words))
        return Draft(self.guard, self.encode(prompt), dashes=not self.bare, words=listed, **more)

    def stop(self, tokens, prompt="", words=()):
        """The first token that the guard bans or takes back, or None if it lets them all be."""
        draft = self.draft(prompt, words)
        for at, token in enumerate(tokens):
            if self.banned(draft.state)[token]:
                return at
            if draft.add(token, is_last=at == len(tokens) - 1):
                assert draft.settled <= len(draft)
                return len(draft)
        assert draft.settled == len(tokens)
        return None

    def can_write(self, text, prompt="", words=()):
        return self.stop(self.encode(text), prompt, words) is None

    def disagreement(self, text, words=(), tokens=None):
        """How the guard departs from the gate's counter on this text, if it does."""
        tokens, spans = tokens or self.encode(text), marks(text, words)
        if (at := self.stop(tokens, words=words)) is None:
            return "missed a mark" if spans and not self.bare else None
        start, end = len(self.decode(tokens[:at])), len(self.decode(tokens[: at + 1]))
        end += len(text[end:]) - len(text[end:].lstrip(" "))
        if any(left <= end and start < right for left, right in spans):
            return None
        return f"changed {text[max(start - 30, 0) : end + 30]!r}"


guarded, _joined = cache(Guarded), cache(joined_words)
