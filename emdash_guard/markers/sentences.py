"""Habits of the sentence, such as ", highlighting its importance" and "No setup. No config."

Every pattern here has a bounded reach, so the time grows only in step with the text.
"""

import re
import sys
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import pairwise

from emdash_guard.markers.marker import without_overlaps
from emdash_guard.markers.prose import REMOVED, RULE, Span
from emdash_guard.markers.words import fold

# Finding a pattern, and reading what stands around a match.

_REACH = 300
_QUOTATION_REACH = 600
_ABBREVIATION = r"(?:\b(?:Mrs?|Ms|Dr|St|Prof|Jr|Sr|Inc|Co|vs?|etc|al|Vol|Fig|pp|[A-Za-z])\.)"
_ENDS_IN_ABBREVIATION = re.compile(rf"{_ABBREVIATION}\Z")
_STOP = re.compile(r"[.!?][\"”’*_)]*+(?=\s|\Z)|\n")
_OPENING_QUOTE = re.compile(r'“|(?<![^\s(\[*_:])"(?=\S)|(?<=—)"(?=\w)')


_LETTERS_ONLY = bytes(byte if chr(byte).islower() else ord(" ") for byte in range(256))


@lru_cache(maxsize=1)  # several markers ask about the same answer in turn
def words_of(text: str) -> frozenset[bytes]:
    """Every run of ASCII letters, in lower case. Bytes are several times faster than text here."""
    return frozenset(fold(text).encode("ascii", "replace").translate(_LETTERS_ONLY).split())


class Cue:
    """Finds a pattern in the text in lower case, starting at the start of a word.

    `keeps` rejects a match for what stands around it. If `signs` are given, every match holds one
    of those words, so most texts need no search.
    """

    def __init__(
        self, pattern: str, keeps: Callable[[str, int, int], bool] | None = None, signs: str = ""
    ) -> None:
        # A space in the pattern stands for itself. Only line breaks and indents are layout.
        self._source = r"\b(?:" + re.sub(r"\n\s*", "", pattern) + ")"
        self._keeps = keeps
        self._signs = frozenset(signs.encode().split())

    def __call__(self, text: str, start: int = 0, end: int = sys.maxsize) -> list[Span]:
        plain = fold(text)
        if self._signs:
            if not (signs := [sign.decode() for sign in self._signs & words_of(text)]):
                return []
            start = max(start, min(map(plain.find, signs)) - _REACH // 3)
            end = min(end, max(map(plain.rfind, signs)) + _REACH)
        matches = self._pattern.finditer(plain, start, end)
        return [m.span() for m in matches if not self._keeps or self._keeps(text, *m.span())]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(self._source)


def sentence_before(text: str, at: int) -> str:
    """The part of a sentence that comes before an offset."""
    start = max(at - _REACH, 0)
    for stop in _STOP.finditer(text, start, at):
        start = stop.end()
    return text[start:at].lstrip()


def sentence_after(text: str, at: int) -> str:
    """The rest of a sentence, with its full stop."""
    stop = _STOP.search(text, at, at + _REACH)
    return text[at : stop.end() if stop else at + _REACH]


def starts_sentence(text: str, at: int) -> bool:
    before = text[max(at - 20, 0) : at].rstrip(f' \t*_#>•"“{REMOVED}{RULE}').removesuffix("-")
    if not before or before.rstrip(" ").endswith("\n"):
        return True
    return before.rstrip('"”’)')[-1:] in ".!?" and not _ENDS_IN_ABBREVIATION.search(before)


def is_quoted(text: str, at: int) -> bool:
    """Whether the last quotation mark before an offset opened a quotation."""
    last = max(text.rfind(mark, max(at - _QUOTATION_REACH, 0), at) for mark in '"“”')
    return last >= 0 and _OPENING_QUOTE.match(text, last) is not None


# A clause in -ing that is added to a whole sentence, to say what it means or brings about.

_PARTICIPLE = re.compile(
    r""",[ ](?=[a-z ]{3,24}ing[ ])((?:(?:thus|thereby|further|[a-z]+ly)[ ])?(?:
      (?:highlight|underscor|underlin|emphasi[sz]|showcas|demonstrat|illustrat|exemplify
        |symboli[sz]|signify|signall?|embody|indicat|suggest|imply|cement|solidify|reinforc
        |reaffirm|ensur|foster|promot|enhanc|enabl|allow|empower|facilitat|improv|reduc|boost
        |strengthen|minimi[sz]|maximi[sz]|(?:re)?shap|revolutioni[sz]|influenc|impact|affect
        |exacerbat|prompt|spark|creat|provid|offer|prevent|inspir|encourag|caus)ing
    | (?:leading|contributing)[ ]to | resulting[ ]in | paving[ ]the[ ]way | setting[ ]the[ ]stage
    | reflecting(?![ ](?:on|off|in|back|(?:the[ ])?(?:sun|moon)?light)\b)
    | marking[ ](?:an?|the|one)(?=[ ](?:[\w-]+[ ]){0,2}(?:shift|point|moment|milestone|step|start
        |end|beginning|era|chapter|first|departure|change))
    | making(?=[ ](?:it|them)[ ]|[ ](?:[\w'-]+[ ]){1,4}(?:more|less|easier|harder|possible)\b)
    | raising(?=[ ](?:\w+[ ])?(?:questions|concerns)) | leaving[ ]an?[ ](?:lasting|indelible)
    | transforming(?![ ](?:into|from)) | reminding[ ](?:us|readers|visitors)
    ))[ ](?!(?:and|or)[ ])""",
    re.VERBOSE,
)
_OPENS_AN_INTRODUCTION = re.compile(
    r"\W*(?:(?:and|but|however),? )?(?:if|when|while|although|though|because|since|as|after|before"
    r"|once|in|on|at|for|with|without|by|to|from|despite|given|beyond|during)\b[^,]*\Z"
)
_ENDS_IN_A_GERUND = re.compile(
    r"(?:\A\W*|[:(—] ?|\b(?:by|as|like|includes?|including|involves?|means|of|for|on|in|about) )"
    r"(?!\w*thing|during)[a-z]{2,}ing\b[^.;:]{0,100}\Z"
)
_NEXT_GERUND = re.compile(r"[^.;]{0,160}?,(?: and| or)? [a-z]+ing\b")
_MAIN_VERB = re.compile(
    r"(?:(?!\b(?:that|which|who|how|what|why|when|where|as|and|but|if|it|they|we|you|i|he|she)\b)"
    r"[^,;:—])*+,? ?(?<=, )(?:is|are|was|were|has|have|can|will)\b"
)


def find_trailing_participles(text: str) -> list[Span]:
    spans = []
    for match in _PARTICIPLE.finditer(text):
        before = sentence_before(text, match.start()).lower()
        after = sentence_after(text, match.end()).lower()
        is_subject = len(before.split()) == 1 or _OPENS_AN_INTRODUCTION.match(before)
        is_listed = _ENDS_IN_A_GERUND.search(before) and _NEXT_GERUND.match(after)
        if not (is_subject or is_listed or _MAIN_VERB.match(after)):
            spans.append(match.span(1))
    return spans


# "Serves as" and its like, where "is" would do.

_BEING_SERVED = re.compile(r"\b(?:is|are|was|were|be|been|being|best|when|\w's)(?: \w+)? \Z")
_NOUN_BEFORE = re.compile(r"\b(?:an?|the|my|his|her|its|their|our|your|those|first|last) \Z")
_OFFICE = re.compile(
    r" (?:(?!(?:of|for|to|in|that)\b)[\w'.-]+ ){0,4}?(?:president|chair\w*|director|ceo|chief|head"
    r"|minister|secretary|governor|mayor|senator|judge|officer|captain|commander|ambassador|member"
    r"|professor|editor|manager|advis[eo]r|consultant|coordinator|soldier|nurse|pilot|counsel)s?\b"
)


def _means_is(text: str, start: int, end: int) -> bool:
    """It does not in "rice is served as a side", or in "she served as mayor"."""
    plain = fold(text)
    before = plain[max(start - 24, 0) : start]
    is_passive = plain.startswith("served", start) and _BEING_SERVED.search(before)
    return not (is_passive or _NOUN_BEFORE.search(before) or _OFFICE.match(plain, end, end + 100))


find_serves_as = Cue(
    r"""
    serv(?:es?|ed|ing) as\b(?! (?:if|though|well|long|many|much|soon|needed|is)\b)
    |(?:stands?|standing|stood|acts?|acted|acting|functions?|functioned|functioning) as
    (?= (?:an?|one of|both|proof)\b)
    |(?:stands?|acts?|acted|acting|functions?|functioned|functioning) as(?= the\b)
    """,
    _means_is,
    "serve serves served serving stand stands standing stood act acts acted acting function "
    "functions functioned functioning",
)


# A claim that is credited to nobody in particular.

_NAMES_THE_SOURCE = re.compile(r"\((?:[^()]{0,80}\D)?(?:19|20)\d\d\w?\)|\[\d+\]|\bet al\b")
_OPENS_A_CLAUSE = re.compile(
    r"(?:\A|[^\w\s'-] ?|\n|\b(?:and|but|while|although|though|yet|as|that|because|since|whereas"
    r"|what|however|which|where|so|with) )\Z"
)


def _names_nobody(text: str, start: int, end: int) -> bool:
    """A citation points to someone, and so do "these studies" and "Harvard researchers"."""
    before = fold(text)[max(start - 12, 0) : start]
    if not (text[start:end].lower().startswith("according") or _OPENS_A_CLAUSE.search(before)):
        return False
    return not _NAMES_THE_SOURCE.search(sentence_after(text, end))


_SOURCES = (
    "experts|studies|research|researchers|scientists|scholars|historians|economists|analysts"
    "|critics|observers|proponents|supporters|advocates|opponents|skeptics|sceptics|commentators"
    "|psychologists|evidence|reports|surveys"
)
find_vague_attributions = Cue(
    rf"""
    (?:(?:some|many|most|several|numerous|multiple|various|other|recent|a growing body of) )?
    (?:(?:industry|health|medical|scientific|leading|climate) )?
    (?:{_SOURCES})
    (?: (?:have|has|also|often|now|generally|widely|long|[a-z]+ly)){{0,2}}
    (?: (?:(?:say|argue|believe|suggest|show|warn|agree|claim|contend|predict|estimate|indicate
    |recommend|caution|note|worry|find)s?|shown|points? out|argued|suggested
    |(?:argu|suggest|show|claim|predict|say)ing
    |(?:(?<=have )|(?<=has )|(?<=ly )|(?<=also ))(?:found|linked|demonstrated|warned|noted)))\b
    |(?:some|many|others)(?: people)?(?: (?:would|might|may|have|also))?
    (?: (?:argue|say|believe|contend|claim|suggest|(?<=have )(?:argued|suggested)))\b
    |it(?:'s| is| has been) (?:(?:widely|often|generally|commonly) (?:believed|said|thought|argued
    |accepted|agreed)|(?:believed|said|argued|suggested)) that\b
    |according to (?:(?:some|many|most|recent) )?(?:experts|studies|research|researchers|scientists)
    \b(?! (?:at|from|by|in|published|conducted)\b)
    """,
    _names_nobody,
    f"{_SOURCES.replace('|', ' ')} argue say believe contend claim suggest argued suggested "
    "believed said thought accepted agreed",
)


# A small drum roll before a point: "The result? Silence.", or "Here's the thing:".

_PAYOFF = (
    r"(?:result|catch|kicker|twist|secret|truth|problem|answer|reason|solution|verdict|upshot|irony"
    r"|takeaway|trick|lesson|outcome|difference|reality|rub|deal|thing|part|news|bottom line)s?"
)
_SHORT_QUESTION = re.compile(
    r"""(?: (?:(?:And|But)[ ](?:the|my|our|your)|The|My|Our|Your|His|Her|Their|Its)
             (?:[ ][\w'’-]++){1,4}
           | (?:Best|Worst)[ ](?:part|of[ ]all) | Plot[ ]twist | Result | Translation
           | Bottom[ ]line
           | (?:(?:And|But)[ ]y|Y)ou[ ]know[ ]what | (?:(?:And|But)[ ]g|G)uess[ ]what
           | (?:(?:And|But)[ ]h|H)onestly | Why(?=\?[*_]*[ ]Because)
         )\?""",
    re.VERBOSE,
)
_ANSWERED = re.compile(r"\?[*_]{0,2}+\s{1,2}+[*_]{0,2}+(?!Or\b)[\w$]")
_ANNOUNCED = Cue(
    rf"""
    here(?:'s| is) (?:the (?:[\w-]+ ){{0,2}}?{_PAYOFF}(?=[:.,—]| (?:about|that|nobody|no one)\b)
    |what (?:nobody|no one|they don't|most people)\b|where it gets\b)
    """,
    signs="here",
)
_COLON = re.compile(r":(?= \w)")
_BEFORE_A_COLON = re.compile(
    rf"""\b(?: (?:(?:But|And)[ ]t|T)he[ ]
               (?: result | catch | kicker | twist | secret | irony | best[ ]part | upshot
                 | {_PAYOFF}[ ](?:is|was)
                 | (?:[\w-]+[ ]){{1,2}} (?:is|was|are|were)[ ] (?:[a-z]+ly[ ])?
                   (?:simple|clear|this|stark|brutal) )
             | Plot[ ]twist | Spoiler(?:[ ]alert)? )\Z""",
    re.VERBOSE,
)


def find_reveals(text: str) -> list[Span]:
    """The writer must answer the question, so one in dialogue or among other questions is none."""
    spans = _ANNOUNCED(text)
    for colon in _COLON.finditer(text):
        teaser = _BEFORE_A_COLON.search(text, max(colon.start() - 50, 0), colon.start())
        if teaser and starts_sentence(text, teaser.start()):
            spans.append((teaser.start(), colon.end()))
    for mark in _ANSWERED.finditer(text):
        end = mark.start() + 1
        question = _SHORT_QUESTION.search(text, max(end - 60, 0), end + 12)
        while question and question.end() < end:
            question = _SHORT_QUESTION.search(text, question.end(), end + 12)
        if not question or question.end() != end:
            continue
        start = question.start()
        is_alone = not text.endswith("? ", 0, start) and "?" not in sentence_after(text, end + 1)
        if is_alone and starts_sentence(text, start) and not _is_dialogue(text, start):
            spans.append((start, end))
    return without_overlaps(spans)


def _is_dialogue(text: str, at: int) -> bool:
    """A slogan or a post is often delivered in quotation marks, but as the answer's first words."""
    return is_quoted(text, at) and at > _REACH


# A run of very short sentences.

_SHORT = r"[A-Z][\w'’-]{0,24}+(?: [\w'’-]{1,24}+){0,3}+[.!](?![^\s*_\"”])"
_SHORT_SENTENCE = re.compile(_SHORT)
_SHORT_AFTER_A_STOP = re.compile(rf"[.!](?: {_SHORT})++")
_SHORT_AT_THE_END = re.compile(rf"(?<![\w'’-]){_SHORT}\Z")
_DENIES = ("No ", "Not ", "Zero ", "Never ")
_MOST_WORDS_IN_A_RUN_OF_THREE = 10


def find_staccato(text: str) -> list[Span]:
    """A run is three sentences of about three words each, or two that both open with a denial."""
    spans = []
    for tail in _SHORT_AFTER_A_STOP.finditer(text):
        start = tail.start() + 1
        head = _SHORT_AT_THE_END.search(text, max(start - 100, 0), start)
        sentences = _SHORT_SENTENCE.finditer(text, head.start() if head else start, tail.end())
        whole = [
            one
            for one in sentences
            if starts_sentence(text, one.start()) and not _ENDS_IN_ABBREVIATION.search(one[0])
        ]
        if _is_run([one[0] for one in whole]):
            spans.append((whole[0].start(), whole[-1].end()))
    return without_overlaps(spans)


def _is_run(sentences: list[str]) -> bool:
    if any(a.startswith(_DENIES) and b.startswith(_DENIES) for a, b in pairwise(sentences)):
        return True
    words = [sentence.count(" ") + 1 for sentence in sentences]
    return any(
        sum(words[n : n + 3]) <= _MOST_WORDS_IN_A_RUN_OF_THREE for n in range(len(words) - 2)
    )


# Words that join sentences without saying how they relate. "However" and "For example" do say.

_TRANSITION = re.compile(
    r"(?:Moreover|Furthermore|Additionally|Ultimately|Overall|Notably|Importantly|Crucially|Lastly"
    r"|Interestingly|More importantly|Most importantly|What['’]s more|All in all"
    r"|That (?:being )?said"
    r"|In (?:addition|conclusion|summary|essence|short|closing)|To (?:sum up|summari[sz]e|conclude)"
    r"|With that (?:said|in mind)|Having said that|Looking ahead|Moving forward)(?=[*_]{0,2},)"
)


def find_transitions(text: str) -> list[Span]:
    return [m.span() for m in _TRANSITION.finditer(text) if starts_sentence(text, m.start())]
