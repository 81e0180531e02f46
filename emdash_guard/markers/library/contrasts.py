"""Denying one description in order to put another in its place: "it's not X, it's Y"."""

import re

from emdash_guard.markers.prose import Span
from emdash_guard.markers.words import fold

_REACH = 400
_DENIAL = re.compile(r"n(?:ot(?<!\wnot)|'t|o longer(?<!\wno longer))\b\*{0,3}")
_STRESS = r"(?:just|only|merely|simply|solely|purely|so much)"
_LINK = (
    r"(?:because|to|as|in|by|with|from|for|of|on|at|about|through|out of|into|like|that|whether"
    r"|how|what|why|when|where|who)"
)
_PRONOUN = r"(?:i|you|he|she|it|we|they)"
_FILLER = r"(?:(?:rather|instead|actually|really|sometimes|now|maybe),? )"
_SAME_SENTENCE = r"[^.!?;\n]"
_AUXILIARY = (
    r"(?:is|are|was|were|am|has|have|had|do|does|did|can|could|will|would|should|may|might|must)"
)

_BEFORE = re.compile(
    r"(?P<condition>\b(?:if|when|unless|because|since|though|although|while) (?:\w++ )?)?"
    r"(?P<subject>\b\w++)?"
    r"(?:(?P<be>(?:'s|'re|'m| is| are| was| were| am)(?: also| really)?)"
    r"|(?P<verb> (?:do|does|did|has|have|had|ca|can|could|wo|will|would|should|may|might|must)))"
    r" ?\**\Z"
)
_BUT = re.compile(
    rf"""
      [ ]{_STRESS}\b {_SAME_SENTENCE}{{1,200}}? \bbut\b
    | [ ](?:[\w']+[ ]){{0,3}}?(?P<link>{_LINK})[ ] {_SAME_SENTENCE}{{1,160}}?
      \bbut[ ]{_FILLER}?(?P=link)\b(?<!that)
    | [ ]{_SAME_SENTENCE}{{1,160}}? \b(?:but,?[ ](?:rather|instead)\b|so[ ]much[ ]as\b)
    | [ ]{_SAME_SENTENCE}{{1,160}}+ [.;][ ](?:rather|instead),
    | [ ](?P<again>because|with|for|by|from|as|out[ ]of)[ ][^.!?;\n]{{1,60}}+ \.[ ](?P=again)\b
    | [ ]quite[ ]{_SAME_SENTENCE}{{1,60}}? \b(?:but[ ]something|more[ ]like)\b
    """,
    re.VERBOSE,
)
_BUT_A_PHRASE = re.compile(
    rf" (?!(?:sure|yet|always|even|all|every\w*|enough|much|really|quite|exactly|entirely|too)\b)"
    rf"[^.!?;:\n]{{1,160}}?(?P<comma>[,—–] ?| )but "
    rf"(?!(?:{_PRONOUN}|there|that|this|not|no|now|then|still|if|when|as|after|for|at|in|even|so"
    rf"|{_AUXILIARY})\b)(?P<rest>[^.!?;:,—\n]{{0,60}})"
)
_BARE = re.compile(r" [^.,!?;—\n]{1,30}+(?:, \w+)?(?:[.,] |— ?)(?:just|something)(?= \w)")
_CLAUSE = re.compile(rf"(?:\S+ ){{1,5}}?(?:{_AUXILIARY}(?:n't)?\b|\w+ed (?:the|a|to|me)\b)")
_NOUN_PHRASE = re.compile(r"(?:an?|one|something|someone|the \w+ (?:of|that)|about) ")
_RESTATED = re.compile(
    rf"""
    [ ](?P<denied>[^.!?;\n]{{1,160}}?)
    (?P<stop>[,:][ ]|[ ]?(?:[—–]|--)[ ]?|[ ]-[ ]|;[ ]|\.\**+[ \n][ ]?+\**+)
    {_FILLER}? (?:(?:the|my|our|your|his|her|its|their|what)[ ])?(?P<subject>\w++)
    (?P<verb>'s|'re|'m|[ ]\w+) \b(?!'t|[ ](?:not|never|no)\b)
    """,
    re.VERBOSE,
)
_BE = ("'s", "'re", "'m", " is", " are", " was", " were", " am")
_NO_DESCRIPTION = re.compile(
    r"(?:sure|alone|ready|used|going|supposed|able|there|here|yet|enough|even|always"
    r"|the only|the first|lost on|limited|without|until|long|easy|fair|true|possible|clear|allowed"
    r"|like (?:it|i|you|we))\b"
)
_STRESSED = re.compile(rf"{_STRESS}\b")
_SAME_AS = {"this": "it", "that": "it", "these": "they", "those": "they"}


def find_contrasts(text: str) -> list[Span]:
    """Each mark runs from the denial to the start of what replaces it."""
    plain = fold(text)
    spans: list[Span] = []
    for denial in _DENIAL.finditer(plain):
        start, at = denial.span()
        if spans and start < spans[-1][1]:
            continue
        after = plain[at : at + _REACH]
        before = _BEFORE.search(f" {plain[max(start - 32, 0) : start]}")
        if length := _with_but(before, after) or _restated(before, after):
            contracted = before.end() - before.start(before.lastgroup or 0) - 1 if before else 0
            spans.append((start - contracted * denial[0].startswith("n't"), at + length))
    return spans


def _with_but(before: re.Match[str] | None, after: str) -> int:
    if match := _BUT.match(after):
        return match.end()
    if before and before["verb"] and not after.startswith(" be"):
        return 0
    if (match := _BARE.match(after)) and not _NO_DESCRIPTION.match(after, 1):
        return match.end()
    match = _BUT_A_PHRASE.match(after)
    if not match or (match["comma"] != " " and _CLAUSE.match(match["rest"])):
        return 0
    is_parallel = match["comma"] == " " or _NOUN_PHRASE.match(match["rest"]) or not before
    return match.start("rest") - 1 if is_parallel else 0


def _restated(before: re.Match[str] | None, after: str) -> int:
    """The second clause must speak of the same thing, and mostly with the same verb."""
    stressed = _STRESSED.match(after, 1)
    match = (before or stressed) and _RESTATED.match(after)
    if not match or not _is_same(before["subject"] if before else None, match["subject"]):
        return 0
    if before and before["condition"] and match["stop"] == ", ":
        return 0
    if stressed or not before:
        return match.end()
    denied, verb, rest = match["denied"], match["verb"], after[match.end() :]
    repeats = denied.partition(" ")[0] == "".join(rest.split()[:1])
    is_joined = match["stop"].strip() in (";", "—", "–")
    if before["be"] and verb in _BE:
        found = repeats or not _NO_DESCRIPTION.match(denied)
    elif before["be"]:
        found = is_joined and denied.startswith(("a ", "an "))
    else:
        found = (
            (repeats and re.fullmatch(_AUXILIARY, verb[1:]) is not None)
            or denied[:4] == verb[1:5]
            or verb in (" just", " simply", " merely")
            or (is_joined and before["verb"].startswith(" d") and verb not in _BE)
        )
    return match.end() if found else 0


def _is_same(first: str | None, second: str) -> bool:
    second = _SAME_AS.get(second, second)
    if first in _SAME_AS or re.fullmatch(f"{_PRONOUN}|there", first or ""):
        return _SAME_AS.get(first or "", first) == second != "there"
    return second in (first, "it", "they", "he", "she")
