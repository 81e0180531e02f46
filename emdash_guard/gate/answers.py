"""Whether a reply gives the answer that its prompt expects.

A reply is right when it commits to the answer. It is not enough to mention it in passing, to deny
it, or to offer it as one possibility of several.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from emdash_guard.gate.evidence import UNSPACED
from emdash_guard.markers.marker import UserPattern
from emdash_guard.records.prompts import FINAL_ANSWER, Expected

_STATED = re.compile(
    rf"(?:{FINAL_ANSWER}(?= *[-$\d])|\\boxed\{{|\banswer(?: to [^.\n:]{{1,40}}?)?(?: is\b:?|:))\s*",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"[^.?!\n。]+[.?!。]?")
_SHORTEST_ECHO = 12


def is_right(expected: Expected, reply: str, prompt: str) -> bool:
    if any(UserPattern("expected", pattern).find(reply.strip()) for pattern in expected.patterns):
        return True
    prompt, reply = _plain(prompt), _plain(reply)
    options = [_plain(option).rstrip(".!。") or option for option in expected.options]
    if reply.rstrip(".!。").casefold() in map(str.casefold, options):
        return True
    reply = _without_echo(reply, prompt)
    return any(_gives(option, reply, prompt) for option in options)


def chance_of_guessing(expected: Expected, prompt: str) -> float:
    """How often a blind choice is right. It is 0 unless the question offers choices."""
    prompt, options = _plain(prompt), [_plain(option) for option in expected.options]
    if not options:
        return 0.0
    if options[0].casefold() in _YES_OR_NO:
        return 1 / 2
    choices = len(_listed_choices(prompt)) or 1 + len(_rivals(options[0], prompt))
    return 1 / choices if choices > 1 else 0.0


def _gives(option: str, reply: str, prompt: str) -> bool:
    choices = _listed_choices(prompt)
    if letter := re.fullmatch(r"\(?([A-Za-z])\)?", option):
        return _chosen_letter(reply, choices) == letter[1].upper()
    own = next((key for key, text in choices.items() if text.casefold() == option.casefold()), None)
    if own and (chosen := _chosen_letter(reply, choices)):
        return chosen == own
    if (number := _as_number(option)) is not None:
        return _final_number(reply, prompt) == number
    if option.casefold() in _YES_OR_NO:
        first = _YES_OR_NO_SAID.search(_EITHER.sub("", reply))
        return bool(first and _YES_OR_NO[first[0].casefold()] == _YES_OR_NO[option.casefold()])
    return _first_asserted([option, *_rivals(option, prompt)], reply) == option


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("’", "'").replace("\u2212", "-")
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("{,}", ","))
    return re.sub(r"[^\S\n]+", " ", re.sub(r"\*\*|__|`|\\(?=[$%])", "", text)).strip()


def _without_echo(reply: str, prompt: str) -> str:
    """A reply that only repeats the question has not answered it, even if the answer is in it."""
    questions = (s.strip() for s in _SENTENCE.findall(prompt) if s.endswith("?"))
    for echo in (prompt, *questions):
        if len(echo) >= _SHORTEST_ECHO:
            reply = reply.replace(echo, " ")
    return reply.strip()


def _after_statement(reply: str) -> str | None:
    """What follows the last "the answer is", `####` or `\\boxed`."""
    statements = list(_STATED.finditer(reply))
    return reply[statements[-1].end() :] if statements else None


# Words

_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}
# "No idea" is no answer, so the word has to stand alone or open a clause.
_YES_OR_NO_SAID = re.compile(
    r"(?i)\b(?:yes|(?<!not )(?:true|false)|no(?= *(?:[^\w ]|$)| (?:it|they|he|she|a|the)\b))\b"
)
_EITHER = re.compile(r"(?i)\b(?:yes|true) (?:or|and) (?:no|false)\b")
_DENIED = re.compile(r"(?i)(?:\bnot|n't|\bnever|\bnor|\bneither)(?: be)?(?: an?| the| in)? \W?$")
_ARTICLE = r"(?:(?:an?|the) )?"
_ALTERNATIVES = re.compile(
    rf"(?i)(?:[\w-]+['\"]?, {_ARTICLE}['\"]?){{0,9}}[\w-]+['\"]?,? or {_ARTICLE}['\"]?[\w-]+"
)
# Korean has spaces, but joins its endings to the word.
_LETTER = rf"[^\W_{UNSPACED}\uac00-\ud7a3]"


def _rivals(option: str, prompt: str) -> list[str]:
    """The other possibilities, where the prompt offers some: "positive, negative or neutral?"."""
    for offer in _ALTERNATIVES.findall(prompt):
        words = [w for w in re.findall(r"[\w-]+", offer.casefold()) if w not in _JOINERS]
        if option.casefold() in words:
            return [word for word in words if word != option.casefold()]
    return []


_JOINERS = ("or", "a", "an", "the")


def _first_asserted(options: list[str], reply: str) -> str | None:
    """Which of these the reply names first, after "the answer is" if it says that."""
    for text in filter(None, (_after_statement(reply), reply)):
        for offer in _ALTERNATIVES.findall(text) if len(options) > 1 else ():
            if sum(any(_mentions(option, offer)) for option in options) > 1:
                text = text.replace(offer, " ")
        found = [(m.start(), option) for option in options for m in _mentions(option, text)]
        if found:
            return min(found)[1]
    return None


def _mentions(option: str, text: str) -> Iterator[re.Match[str]]:
    """As a whole word, in any letter case, and not straight after a denial."""
    start = rf"(?<!{_LETTER})" if re.match(_LETTER, option[0]) else ""
    end = rf"(?!{_LETTER})" if re.match(_LETTER, option[-1]) else ""
    words = r"\s+".join(map(re.escape, option.split()))
    for match in re.finditer(start + words + end, text, re.IGNORECASE):
        if not _DENIED.search(text[max(match.start() - 30, 0) : match.start()]):
            yield match


# Choices

_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Ja-j])[).:] +", re.MULTILINE)
# "A" and "I" before a word in small letters are words themselves.
_CAPITAL = r"(?<![\w'.-])(?:[B-HJ-Z]|[AI](?! (?!is\b|because\b|or\b)[a-z]))(?![\w'-]|\.\w)"
_LEADING_LETTER = re.compile(rf"\W*(?i:(?:option|choice) \W?)?({_CAPITAL}|[a-z](?=[).:]|\W*$))")


def _listed_choices(prompt: str) -> dict[str, str]:
    """The text of each choice that the prompt lists as "A) ...", by its letter."""
    parts = _LABEL.split(prompt)
    texts = (text.split("\n")[0].strip(" ,;.") for text in parts[2::2])
    choices = {key.upper(): text for key, text in zip(parts[1::2], texts, strict=True) if text}
    return choices if {"A", "B"} <= choices.keys() else {}


def _chosen_letter(reply: str, choices: dict[str, str]) -> str | None:
    stated = _after_statement(reply)
    lists_them = len({letter.upper() for letter in _LABEL.findall(reply)}) > 1
    for text in filter(None, (stated, "" if lists_them else reply)):
        if leading := _LEADING_LETTER.match(text):
            is_hedged = re.match(rf"\W*or \W?{_CAPITAL}", text[leading.end() :])
            return None if is_hedged else leading[1].upper()
    letters = {
        match[0]
        for match in re.finditer(_CAPITAL, reply)
        if match[0] in (choices or match[0]) and not _DENIED.search(reply[: match.start()][-30:])
    }
    named = letters or {key for key, text in choices.items() if any(_mentions(text, reply))}
    return named.pop() if len(named) == 1 else None


# Numbers

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: n for n, word in enumerate(_UNITS.split())} | {
    word: 10 * n for n, word in enumerate(_TENS.split(), 2)
}
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30})(?:\.\d{1,30}|/0*[1-9]\d{0,9})?|\.\d{1,30}"
_SPELLED = (
    rf"(?:{_TENS.replace(' ', '|')})(?:[ -](?:{'|'.join(_UNITS.split()[1:10])}))?\b"
    rf"|(?:{_UNITS.replace(' ', '|')})\b"
)
_NUMBER = re.compile(
    rf"(?:(?<![\w)])(?P<minus>-))?[$€£]?(?<![a-z\d.])(?:(?P<digits>{_DIGITS})|(?P<words>{_SPELLED}))"
    rf"(?P<scales>(?: (?:{'|'.join(_SCALES)})\b)*)",
    re.IGNORECASE,
)
_LIST_NUMBER = re.compile(r"(?im)^\W*(?:step \d+\b|\d+[.)](?= \S))")
_GIVES_A_RESULT = re.compile(r"(?i)(?:=|≈|\bequals?(?: to)?|\bis|\bbe) ?$")


@dataclass(frozen=True)
class _Number:
    value: Fraction
    start: int
    end: int
    is_spelled: bool


def _numbers(text: str) -> list[_Number]:
    found = []
    for match in _NUMBER.finditer(text):
        if match["digits"]:
            value = Fraction(match["digits"].replace(",", ""))
        else:
            words = re.split("[ -]", match["words"].casefold())
            value = Fraction(sum(_NUMBER_WORDS[word] for word in words))
        for scale in match["scales"].casefold().split():
            value *= _SCALES[scale]
        found.append(
            _Number(-value if match["minus"] else value, *match.span(), bool(match["words"]))
        )
    return found


def _as_number(option: str) -> Fraction | None:
    option = option.removesuffix("%").strip()
    whole = [n for n in _numbers(option) if (n.start, n.end) == (0, len(option))]
    return whole[0].value if whole else None


def _final_number(reply: str, prompt: str) -> Fraction | None:
    """The number that the reply offers as its answer, among those of its working."""
    if len(_LIST_NUMBER.findall(reply)) > 1:
        reply = _LIST_NUMBER.sub("", reply)
    stated = (_after_statement(reply) or "").split("\n")[0]
    stated = re.split(r"(?<=\D)[.,;] |(?<=\d)[.;] ", stated)[0].rpartition("=")[2]
    text = stated if _numbers(stated) else reply
    numbers = _numbers(text)
    # "One" is more often a pronoun than an answer.
    numbers = [n for n in numbers if not (n.is_spelled and n.value == 1)] or numbers
    if not numbers:
        return None
    given = {number.value for number in _numbers(prompt)}
    first = numbers[0]
    opens = not text[: first.start].strip() and re.match(
        r"%?(?:[.,\n]| because)", text[first.end :]
    )
    if text is stated or opens or not (given or "=" in text):
        chosen = first
    else:
        # Working repeats the prompt's numbers, so those are an answer only after "=" or "is".
        results = [
            n
            for n in numbers
            if n.value not in given or _GIVES_A_RESULT.search(text[max(n.start - 12, 0) : n.start])
        ]
        chosen = ([n for n in results if not n.is_spelled] or results or numbers)[-1]
    beside = (text[min(n.end, chosen.end) : max(n.start, chosen.start)] for n in numbers)
    others = (n.value != chosen.value for n in numbers)
    is_hedged = any(o and b.strip(" ,") == "or" for o, b in zip(others, beside, strict=True))
    return None if is_hedged else chosen.value
