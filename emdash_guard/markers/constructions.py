"""Finding two constructions that no word list can: "not X, but Y" and lists of three."""

import re
from collections.abc import Iterator

from emdash_guard.markers.prose import Span
from emdash_guard.markers.words import fold

# Denying one description in order to put another in its place: "it's not X, it's Y".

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


# Lists of exactly three items. They are recognised by the words around the commas, with no parser.

_Words = list[str]

# From a comma to where its sentence, quotation or bracket ends.
_BREAKS = r".;:!?()—–\"“”|\n"
_FROM_A_COMMA = re.compile(rf", [^{_BREAKS}]*+")
_TO_A_BREAK = re.compile(rf"[^{_BREAKS}]*+")
# What every list holds: two items that are not far apart.
_SIGN = re.compile(r", (?:[^ ,]++ ){1,3}?(?:and|or) |, (?!(?:and|or|but) )[^,]{1,100}+, ")
_LONGEST_ITEM = 12
_LONGEST_WORD = 40


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_AND = ("and", "or")
_SUBJECTS = _set(
    "i you he she it we they there this that let i'm i'd i'll i've you're you'll he'd he's she'd "
    "she's it's we're we'll they're they'd there's that's"
)
_AUXILIARIES = _set(
    "is are was were am has have had does did can could will would should may might must"
)
_SUBORDINATORS = _set(
    "if when while as because although though since after before once unless until whether where"
)
_PREPOSITIONS = _set(
    "about in on at by for with without from to of through over under despite during "
    "like among across"
)
_ADVERBS = _set(
    "however moreover furthermore therefore thus instead meanwhile then now today still yet so but "
    "and or first second third next later sometimes often yes no oh well also here too perhaps "
    "overall nevertheless nonetheless again together maybe even not just rather only please"
)
_ASIDES = _set("which who whose whom such including especially particularly said asked each all")
_ARTICLES = _set("a an the")
_DETERMINERS = _ARTICLES | _set("my his her its our their your")
_NO_ITEM = _SUBJECTS | _SUBORDINATORS | _ADVERBS | _ASIDES | _PREPOSITIONS
_INTRODUCES = _SUBORDINATORS | _PREPOSITIONS | _ADVERBS
_INTERRUPTS = _SUBORDINATORS | _set("which who whose unlike despite according compared")
_PARENTHESIS = re.compile(
    r"on the (?:other hand|one hand|contrary|whole)|(?:in|by) (?:contrast|comparison)|of course"
    r"|as a (?:result|rule|whole)|for (?:example|instance|the most part|\w+ part)|after all|however"
    r"|in (?:fact|turn|general|particular|other words|my \w+|the end|any case)|at the same time"
    r"|to be \w+|believe it or not|\w+ly speaking|needless to say|it (?:seems|turns out)"
)
_OPERATOR = re.compile(r"[=<>≤≥≠≈^×÷√\\]| [+*/] ")
_NUMBER_OR_VARIABLE = re.compile(r"[-−$*(\[]*(?:[\d.,/]+[a-z%°]?|[b-hj-z]\d?)[$*)\]]*")


def find_triads(text: str) -> list[Span]:
    """Each mark runs from the first item's last word to the third item's first."""
    spans = []
    done = 0
    for tail in _FROM_A_COMMA.finditer(text):
        if _SIGN.search(tail[0]):
            head = _TO_A_BREAK.match(text[done : tail.start()][::-1])
            start = tail.start() - (head.end() if head else 0)
            spans += [(start + a, start + b) for a, b in _triads(text[start : tail.end()])]
        done = tail.end()
    return spans


def _triads(stretch: str) -> Iterator[Span]:
    pieces = stretch.split(", ")
    parts = [piece.split() for piece in stretch.lower().replace("’", "'").split(", ")]
    if not all(parts):
        return
    end, taken = len(pieces[0]), 0
    for at in range(1, len(parts)):
        start, end = end + 2, end + 2 + len(pieces[at])
        first, third = _series_ending_at(parts, at)
        if first >= 0 and not _continues_a_list(parts, first):
            comma = start - 2 if first == at - 1 else start - 4 - len(pieces[at - 1])
            begin = comma - len(pieces[first].rsplit(" ", 1)[-1])
            if begin >= taken:
                taken = start + len(" ".join(pieces[at].split()[: third + 1]))
                yield begin, taken


def _series_ending_at(parts: list[_Words], at: int) -> tuple[int, int]:
    """For a list that ends in `parts[at]`: the part that holds its first item, and the word at
    which its third item starts. The first is -1 if no list ends there."""
    last = parts[at]
    if last[0] in _AND:
        third = last[2:] if last[1:2] in (["even"], ["ultimately"]) else last[1:]
        found = at > 1 and third and _are_items(parts, at - 2, parts[at - 1], third)
        return (at - 2 if found else -1), 1
    following = parts[at + 1 : at + 3]
    if any(part[0] in _AND for part in following):
        return -1, 0
    for split, word in enumerate(last[1:-1][:3], 1):
        if word in _AND:  # "A, B and C"
            second, third = last[:split], last[split + 1 :]
            found = _are_items(parts, at - 1, second, third) and _fits(parts, at - 1, second, third)
            return (at - 1 if found else -1), split + 1
    second = parts[at - 1]
    if at < 2 or following:
        return -1, 0
    found = _are_alike(parts[at - 2], second, last) and _are_items(parts, at - 2, second, last)
    return (at - 2 if found else -1), 0


def _are_alike(lead: _Words, second: _Words, third: _Words) -> bool:
    """With no "and", only their form shows that the items belong together."""
    if second[0] in _ARTICLES and third[0] in _ARTICLES:
        return not _ARTICLES.isdisjoint(lead) and second[1:2] != ["one"]
    if second[0].endswith("ed") and third[0].endswith("ed"):
        return any(word.endswith("ed") for word in lead)
    if len(second) <= 2 and len(third) <= 2:
        return _SUBJECTS.isdisjoint(second) and (len(second) == 1 or second[0] not in _DETERMINERS)
    return second[0] == third[0] or second[1:2] == third[1:2] == ["that"]


def _are_items(parts: list[_Words], first: int, second: _Words, third: _Words) -> bool:
    lead = parts[first]
    if second[0] in _SUBJECTS or third[0] in _SUBJECTS or second[0] in _AND:
        return False
    if lead[-1] in _ASIDES or len(lead[-1]) > _LONGEST_WORD:
        return False
    if _is_maths(second) or _OPERATOR.search(" ".join(third[:2])):
        return False
    if _is_parenthesis(parts, first) or _PARENTHESIS.fullmatch(" ".join(second)):
        return False
    if second[0] in _AUXILIARIES and first and _AUXILIARIES.isdisjoint(lead):
        return False  # "Paris, the capital of France, is large and busy"
    if second[0] == third[0] and second[0] in lead:
        return True
    if not _is_item(second) or third[0] in _SUBORDINATORS or third[0] in ("yet", "so", "but"):
        return False
    if first == 0 and _is_introduction(lead, 3 if len(second) < 3 else 7):
        return False
    return not (_is_aside(lead, second, third) or _is_new_clause(second, third))


def _is_maths(item: _Words) -> bool:
    """Equations, numbers and variables come in threes by chance, and not for style."""
    return bool(_OPERATOR.search(" ".join(item))) or all(map(_NUMBER_OR_VARIABLE.fullmatch, item))


def _is_parenthesis(parts: list[_Words], at: int) -> bool:
    """Whether this part interrupts a sentence, as in "Dogs, on the other hand, are social"."""
    if at < 1:
        return False
    words, subject = parts[at], parts[at - 1]
    if _PARENTHESIS.fullmatch(" ".join(words)):
        return True
    is_subject = (
        len(subject) <= 5
        and subject[0] not in _NO_ITEM
        and _AUXILIARIES.isdisjoint(subject)
        and not any(word.endswith(("ed", "ly")) for word in subject)
    )
    return at == 1 and is_subject and words[0] in _INTERRUPTS and len(parts[at + 1]) > 1


def _is_aside(lead: _Words, second: _Words, third: _Words) -> bool:
    """As in "she left, slamming the door, and ran", or "he came home, tired, and went to bed"."""
    word, then = second[0], second[1] if len(second) > 1 else ""
    if word.endswith("ing") and (then in _DETERMINERS or then in _PREPOSITIONS):
        return not (third[0].endswith("ing") and any(one.endswith("ing") for one in lead))
    if word.endswith(("ed", "own")) and (not then or then in _INTRODUCES):
        return len(third) > 2 and not any(one.endswith("ed") for one in (*lead[-4:], third[0]))
    is_adverb = word.endswith(("ously", "ally", "tly", "ely")) and not then
    return is_adverb and not lead[-1].endswith("ly")


def _is_new_clause(second: _Words, third: _Words) -> bool:
    if third[0] not in _DETERMINERS:
        return False
    has_verb = not _AUXILIARIES.isdisjoint(third[:4]) and len(second) > 3
    return has_verb or second[0] in _AUXILIARIES or (len(second) == 3 and second[1] == "and")


def _fits(parts: list[_Words], first: int, second: _Words, third: _Words) -> bool:
    """Whether "A, B and C" is a list, and not a pair after an introduction or in an aside."""
    if first == 0 and parts[0][0] in _INTRODUCES and len(parts[0]) < 11:
        return False
    if first and parts[first][0] in _INTRODUCES and len(parts[first]) < 4:
        return False
    if second[0].endswith("ing"):
        return third[0].endswith("ing") and any(word.endswith("ing") for word in parts[first][-2:])
    lead = parts[first]
    if second[0] in _DETERMINERS:
        return len(second) > 1 and second[0] in lead[-4:] and third[0] in _DETERMINERS
    # "It hung in the air, cold and still" describes its noun.
    return not (len(third) == 1 and len(lead) > 1 and lead[-2] in _DETERMINERS)


def _continues_a_list(parts: list[_Words], first: int) -> bool:
    """Whether the supposed first item is itself one of a longer list."""
    item, second = parts[first], parts[first + 1]
    if not first or (first == 1 and _is_introduction(parts[0], 4)):
        return False
    if _is_parenthesis(parts, first - 1):
        return False
    if item[0] == second[0] and item[0] in _NO_ITEM:
        return item[0] in parts[first - 1][-len(item) - 2 :]
    if item[0].endswith("ing") and not second[0].endswith("ing") and len(item) > len(second):
        return False
    is_clause = not _PREPOSITIONS.isdisjoint(item[2:]) or parts[first - 1][0] in _INTRODUCES
    slack = 1 if is_clause else 2
    return _is_item(item) and len(item) <= len(second) + slack


def _is_item(words: _Words) -> bool:
    return (
        len(words) <= _LONGEST_ITEM
        and words[0] not in _NO_ITEM
        and _AUXILIARIES.isdisjoint(words[1:4])
    )


def _is_introduction(words: _Words, longest: int) -> bool:
    is_adverb = len(words) == 1 and words[0].endswith("ly")
    return is_adverb or (
        words[0] in _INTRODUCES and len(words) <= longest and _AUXILIARIES.isdisjoint(words)
    )
