"""Denying one description in order to put another in its place: "it's not X, it's Y"."""

import re

from emdash_guard.markers.prose import Span

_REACH = 400
_DENIAL = re.compile(r"n(?:ot(?<!\wnot)|'t|o longer(?<!\wno longer))\b")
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
    rf"(?:\b(?P<subject>{_PRONOUN}|this|that|these|those|there))?"
    rf"(?:(?P<be>(?:'s|'re|'m| is| are| was| were| am)(?: also| really)?)"
    rf"|(?P<verb> (?:do|does|did|has|have|had|ca|can|could|wo|will|would|should|may|might|must)))"
    r" ?\Z"
)
_BUT = re.compile(
    rf"""
      [ ]{_STRESS}\b {_SAME_SENTENCE}{{1,200}}? \bbut\b
    | [ ](?:[\w']+[ ]){{0,3}}?(?P<link>{_LINK})[ ] {_SAME_SENTENCE}{{1,160}}?
      \bbut[ ]{_FILLER}?(?P=link)\b(?<!that)
    | [ ]{_SAME_SENTENCE}{{1,160}}? \b(?:but,?[ ](?:rather|instead)\b|so[ ]much[ ]as\b)
    | [ ]{_SAME_SENTENCE}{{1,160}}+ [.;][ ](?:rather|instead),
    | [ ]quite[ ]{_SAME_SENTENCE}{{1,60}}? \b(?:but[ ]something|more[ ]like)\b
    """,
    re.VERBOSE,
)
_BUT_A_PHRASE = re.compile(
    rf" (?!(?:sure|yet|always|even|all|every\w*|enough|much|really|quite|exactly|entirely)\b)"
    rf"[^.!?;:\n]{{1,160}}?(?P<comma>[,—–] ?| )but "
    rf"(?!(?:{_PRONOUN}|there|that|this|not|no|now|then|still|if|when|as|after|for|at|in|even|so"
    rf"|{_AUXILIARY})\b)(?P<rest>[^.!?;:,—\n]{{0,60}})"
)
_CLAUSE = re.compile(rf"(?:\S+ ){{1,5}}?(?:{_AUXILIARY}(?:n't)?\b|\w+ed (?:the|a|to|me)\b)")
_NOUN_PHRASE = re.compile(r"(?:an?|one|something|someone|the \w+ (?:of|that)|about) ")
_RESTATED = re.compile(
    rf"""
    [ ](?P<denied>[^.!?;\n]{{1,160}}?)
    (?P<stop>[,:][ ]|[ ]?(?:[—–]|--)[ ]?|[ ]-[ ]|;[ ]|\.\**+[ \n][ ]?+\**+)
    {_FILLER}? (?P<subject>{_PRONOUN}|this|that|the[ ]\w+)
    (?P<verb>'s|'re|'m|[ ]\w+) \b(?!'t|[ ](?:not|never|no)\b)
    """,
    re.VERBOSE,
)
_BE = ("'s", "'re", "'m", " is", " are", " was", " were", " am")
_NO_DESCRIPTION = re.compile(
    r"(?:sure|alone|ready|going|supposed|able|there|here|yet|enough|even|always|the only|the first"
    r"|lost on|limited|without|until|long|easy|fair|true|possible|clear|allowed"
    r"|like (?:it|i|you|we))\b"
)
_STRESSED = re.compile(rf"{_STRESS}\b")
_SAME_AS = {"this": "it", "that": "it", "these": "they", "those": "they"}


def find_contrasts(text: str) -> list[Span]:
    """Each mark runs from the denial to the start of what replaces it."""
    plain = text.replace("İ", "i").lower().replace("’", "'")
    spans: list[Span] = []
    for denial in _DENIAL.finditer(plain):
        start, at = denial.span()
        if spans and start < spans[-1][1]:
            continue
        after = plain[at : at + _REACH]
        before = _BEFORE.search(f" {plain[max(start - 20, 0) : start]}")
        if length := _with_but(before, after) or _restated(before, after):
            contracted = before.end() - before.start(before.lastgroup or 0) - 1 if before else 0
            spans.append((start - contracted * (denial[0] == "n't"), at + length))
    return spans


def _with_but(before: re.Match[str] | None, after: str) -> int:
    if match := _BUT.match(after):
        return match.end()
    match = (
        None
        if before and before["verb"] and not after.startswith(" be")
        else _BUT_A_PHRASE.match(after)
    )
    if not match or (match["comma"] != " " and _CLAUSE.match(match["rest"])):
        return 0
    is_parallel = match["comma"] == " " or _NOUN_PHRASE.match(match["rest"]) or not before
    return match.start("rest") - 1 if is_parallel else 0


def _restated(before: re.Match[str] | None, after: str) -> int:
    """The second clause must speak of the same thing, and mostly with the same verb."""
    match = before and _RESTATED.match(after)
    if not (before and match):
        return 0
    first, second = before["subject"], match["subject"]
    if first and _SAME_AS.get(first, first) != _SAME_AS.get(second, second):
        return 0
    if not first and second not in ("it", "they", "he", "she"):
        return 0
    denied, verb = match["denied"], match["verb"]
    if _STRESSED.match(denied):
        return match.end()
    if before["be"]:
        return match.end() if verb in _BE and not _NO_DESCRIPTION.match(denied) else 0
    repeats = denied[:4] == verb[1:5] or after.startswith(" just", match.end() - len(verb))
    is_joined = match["stop"].strip() in (";", "—", "–") and before["verb"].startswith(" d")
    return match.end() if repeats or (is_joined and verb not in _BE) else 0
