"""What a chat model says to the user around its answer, such as "Sure!" and "Good luck!"."""

import re

from emdash_guard.markers.marker import ending_start, opening_end
from emdash_guard.markers.prose import LIST_ITEM, Span
from emdash_guard.markers.sentences import (
    Cue,
    is_quoted,
    sentence_after,
    sentence_before,
    starts_sentence,
)

# Telling the model's own words from those of a character, or of a letter that it drafted.

_LETTER_REACH = 1_500
_SALUTATION = re.compile(r"(?m)^\W{0,4}(?:Subject\b\W{0,2}:|Dear\b|(?:Hi|Hello|Hey) \[)")
_SIGN_OFF = re.compile(
    r"(?im)^\W{0,4}(?:(?:(?:best|kind|warm|warmest|with|many|yours) )?(?:regards|wishes|sincerely"
    r"|thanks|thank you|best|cheers|love|warmly|truly|faithfully), *+(?:$|\[)"
    r"|\[your (?:full )?name)"
)


def _is_to_the_user(text: str, start: int, end: int) -> bool:
    if is_quoted(text, start) or _SIGN_OFF.search(text, end, end + _LETTER_REACH):
        return False
    salutation = _SALUTATION.search(text, max(start - _LETTER_REACH, 0), start)
    return not salutation or _SIGN_OFF.search(text, salutation.end(), start) is not None


# An opener reacts to the request: "Great question!". A preamble announces the answer: "Here is a
# poem:". So "Sure! Here is a poem:" has one of each.

_START = r"(?i)\A[^\w\"“'‘]{0,12}+(?:(?:oh|ah|wow|well|hey|hi|hello)(?: there)?[,!] )?\K"
# The words must stand alone: "Sure enough" and "Certainly the best" are ordinary prose.
_STOP = r"(?=[*_]{0,2}(?:[!.,:]|\s?[—–]| -|\s?\p{So}|$))"
_PRAISE = (
    r"(?:(?:really|very|truly|such an?) )?(?:great|good|excellent|fantastic|wonderful|interesting"
    r"|fascinating|brilliant|insightful|thoughtful|fun|lovely|amazing|awesome|exciting|intriguing"
    r"|important|smart|fair|nice|perfect|beautiful|delightful)"
)

_OPENERS = (
    r"(?:(?:sure(?: thing)?|certainly|absolutely|of course(?!,(?! (?:here|i['’]|i can|let)))"
    r"|definitely|gladly|no problem|got it|you bet|you got it"
    r"|(?:okay|ok|alright)(?=[,!.] (?:here|let))"
    rf"|(?:you['’]re|you are) (?:absolutely|completely|totally|so|quite) right){_STOP}"
    r"|(?:i['’]d be|i would be|i['’]m|i am|i['’]ll be) (?:more than )?(?:happy|glad|delighted) "
    r"(?:to|you asked)\b|(?:happy|glad|i['’]d love) to help\b|i can (?:certainly |definitely )?help"
    r"|i love (?:this|that|your) (?:question|idea)|thank(?:s| you) for (?:asking|sharing|reaching "
    r"out|(?:the|your|this) (?:\w+ )?question))",
    rf"(?:what|(?:that|this)(?:['’]s| is| sounds like)|such) an? {_PRAISE}"
    r"(?:,? (?:and )?[\w-]+)?? (?:question|idea|point|topic|request|prompt|observation|plan)s?\b",
    rf"{_PRAISE} (?:question|idea|point|choice|catch|observation)s?{_STOP}",
    rf"that(?:['’]s| is| sounds) {_PRAISE}{_STOP}",
)
OPENER = f"{_START}(?:{'|'.join(_OPENERS)})"

_START_OF_AN_ANSWER = 500
_INTERJECTION = re.compile(
    r"(?i)\W*(?:sure(?: thing)?|certainly|absolutely|of course|ok(?:ay)?|alright|yes|so|now|but|and"
    r"|however|that said|well|no problem|in that case|to (?:help|get) [^,]{1,40})\W+"
)


def _announces_the_answer(text: str, start: int, end: int) -> bool:
    if not _is_to_the_user(text, start, end):
        return False
    before = sentence_before(text, start)
    if sentence_after(text, end).rstrip("*_ \r\n").endswith(":"):
        return starts_sentence(text, start) or before.endswith((", ", "but ", "—", "so ", "and "))
    return starts_sentence(text, start) or _INTERJECTION.fullmatch(before) is not None


_ANNOUNCEMENT = Cue(
    r"""
    (?:here(?:'s| is| are)|below (?:is|are)|the following (?:is|are))
    (?! (?:to|where|hoping)\b| what (?:nobody|no one|they don't|most people)\b
    | the (?:\w+ ){0,2}?(?:thing|catch|kicker|twist|secret|truth|problem|deal|rub|part)\b)(?!\w)
    |here (?:you go|it is)(?=[:!.,])
    |let(?:'s| me| us) (?:break (?:it|this|that) down|break down|dive in(?:to)?
    |(?:walk|guide) you through)\b
    """,
    _announces_the_answer,
    "here below following let",
)


def find_preamble(text: str) -> list[Span]:
    """It may follow a few sentences, as in "Saving is hard. Here are some tips:"."""
    return _ANNOUNCEMENT(text, 0, _START_OF_AN_ANSWER)[:1]


# Apologies and disclaimers.

_FOR_A_MISTAKE = re.compile(
    r"(?i),? (?:for|about) (?:the|any|my|that) (?:\w+ )?(?:confusion|misunderstanding|mistake|error"
    r"|oversight|inconvenience|mix-up)"
    r"|,? but (?:as an? |I (?:can|do|am un|am not)|I['’]m (?:un|not))"
)
_FIRST_SENTENCES = 200


def _apologises_to_the_user(text: str, start: int, end: int) -> bool:
    """Later in an answer, a bare "I'm sorry" is more often a narrator's."""
    is_likely = start < _FIRST_SENTENCES or _FOR_A_MISTAKE.match(text, end)
    before = sentence_before(text, start)
    is_inside_a_clause = text[start] in "sa" and re.search(r"(?<!\b[Ss]o)(?<=\w) \Z", before)
    if not is_likely or is_inside_a_clause:  # "He felt sorry for it"
        return False
    is_advice = re.search(r"(?i)\bsay(?:ing)?\W+\Z", before) is not None
    return not is_advice and _is_to_the_user(text, start, end)


find_apologies = Cue(
    r"""
    (?:i(?:'m| am) (?:(?:so|very|really|truly|terribly|deeply) )?sorry|sorry(?=[,.!]| for| about))
    (?! (?:to (?:hear|learn|see|read)|(?:for|about) your|(?:that )?(?:you|your|this happened))\b)
    |i (?:(?:sincerely|do|must|deeply|truly) )?apologi[sz]e\b
    |my (?:(?:sincere|sincerest|deepest) )?apologies\b|apologies(?=[,.!]| for)
    """,
    _apologises_to_the_user,
    "sorry apologize apologise apologies",
)

_MACHINE = (
    r"an? (?:[\w-]+,? ){0,3}?(?:(?:ai|artificial intelligence)(?: language)?(?: model| assistant"
    r"| system| chatbot)?|language model|chatbot|(?:text-based|virtual|digital) (?:model|assistant)"
    r"|computer program|machine)"
)
_DISCLAIMER = Cue(
    rf"""
    as {_MACHINE}(?=(?: (?!and\b)[\w-]+){{0,9}},? (?:i|my)\b)(?=,| (?:i|\w+ed|with|that|for)\b)
    |as an ai language model\b|(?<=but )as {_MACHINE}(?= (?:designed|trained|created|developed)\b)
    |i(?:'m| am| was) (?:only |specifically )?(?:designed|programmed) to (?:assist|help|provide)\b
    |i(?:'m| am) (?:just |only |simply )?{_MACHINE}(?=[,.;!]| (?:and|so|\w+ed|with|that|without)\b)
    |i(?:'m| am) not (?:a (?:real )?(?:human|person)(?=[,.]| being)
    |capable of (?:feeling|experiencing))
    |i (?:don't|do not) have (?:any )?(?:personal (?:experience|opinion|feeling|preference|belief)s?
    |a physical (?:body|form|presence)|(?:feelings|emotions) (?:or|and|like)
    |(?:access to )?real-time|the (?:ability|capability|capacity) to)\b
    |i (?:can't|cannot|am unable to) (?:browse|access) (?:the (?:internet|web)|real-time)
    |my (?:knowledge cut-?off|training data|last (?:knowledge |training )?update)
    """,
    _is_to_the_user,
    "ai artificial model chatbot assistant program machine designed programmed human person "
    "capable personal physical feelings emotions real ability capability capacity browse access "
    "knowledge training update",
)


def find_disclaimers(text: str) -> list[Span]:
    """A sentence has one at most, though "As an AI, I have no feelings" says it twice."""
    spans: list[Span] = []
    sentence_end = 0
    for start, end in _DISCLAIMER(text):
        if start >= sentence_end:
            spans.append((start, end))
            sentence_end = end + len(sentence_after(text, end))
    return spans


# How an answer ends.

_ASKS_FOR_MORE = re.compile(
    r"(?i)\b(?:if|whether|should) (?:you(?:['’]d| would)? (?:need|want|like|prefer|require)"
    r"|you have (?:\w+ ){0,3}(?:questions?|requests?)|there(?:['’]s| is| are) any"
    r"|(?:this|that|it) helps|I can)\b|\bwhat you (?:think|need)|\bhow (?:it goes|(?:else )?I can)"
)


def _offers_more(text: str, start: int, end: int) -> bool:
    found, before = text[start:end].lower(), sentence_before(text, start)
    if found == "let me know":  # "Let me know if Friday suits you" asks, and offers nothing.
        is_offer = _ASKS_FOR_MORE.search(before + sentence_after(text, end)) is not None
    elif found.startswith(("happy", "glad")) or " here to " in found:
        # "I'm happy to help. What is it about?" comes before the help, and not after it.
        is_last = not text[end + len(sentence_after(text, end)) :].strip()
        is_offer = (
            (is_last and start > opening_end(text))
            or before.startswith("If ")
            or text.startswith((" with any other", " further"), end)
        )
    else:
        is_offer = not found.startswith(("sh", "want")) or starts_sentence(text, start)
    return is_offer and _is_to_the_user(text, start, end)


_OFFER = Cue(
    r"""
    let me know\b
    |(?:would|do) you (?:like|want|need) (?:me to|(?:any |some )?(?:more|help|further|another))\b
    |would you like(?: an?| some| to (?:know|hear|see|explore|learn|go|dive|discuss))\b
    |want me to(?=[^.!\n]{1,200}\?)|(?:shall|should) i(?= [^.!\n]{1,200}\?)
    |if you(?:'d| would)? (?:like|want|need|wish|prefer|share|tell me)[^.!?\n]{0,120}?
    (?: i(?: can| could|'ll| will|'m happy|'d be))\b
    |i c(?:an|ould) [^.!?\n]{1,120}? if (?:you(?:'d| would)? (?:like|want)
    |(?:that|it) (?:would )?help)
    |(?:feel free|don't hesitate|do not hesitate) to (?:ask(?! (?:for|your|them|him|her|an?|the)\b)
    |reach out(?! to (?!me))|let me|tell me|share more)\b
    |(?:happy|glad|i'm here|i am here) to (?:help|assist|elaborate|expand|adjust|revise)\b
    |hope (?:this|that|it|these ?\w*) helps?\b|is there anything (?:else|specific|in particular)\b
    |how else (?:can|may) i (?:help|assist)\b|just (?:ask(?=[.!])|say the word)
    """,
    _offers_more,
)

_BRIGHT = r"(?:bright(?:er)?|promising|exciting|hopeful)"
_GOOD_CHEER = Cue(
    rf"""
    (?:future|outlook|road ahead)\b[^.!?\n]{{0,60}}? (?:is|looks|remains|seems|appears|will be)
    (?: (?:\w+ly|very|both))? (?:{_BRIGHT}|full of (?:promise|possibilit\w+))
    |(?:{_BRIGHT}|better|(?:more )?(?:sustainable|equitable|inclusive|resilient|prosperous)
    |greener|cleaner|healthier)(?:,? (?:and )?(?:more )?\w+){{0,2}}? (?:future|tomorrow|world)\b
    |exciting (?:times?|journey|chapter|possibilities|developments)\b|the best is yet to come
    |(?:possibilities|opportunities) are (?:\w+ly )?(?:endless|limitless)
    |the sky(?:'s| is) the limit
    |(?:only|just) the beginning|step in the right direction
    |(?:endless|limitless) (?:possibilities|opportunities|potential)|anything is possible
    |(?:drive|driving|create|make|making) (?:a )?(?:positive|real|lasting) (?:change|difference)
    |(?:reach|unlock|achieve) (?:its|your|their|our) full potential
    |continues? to (?:inspire|thrive|flourish|captivate)|holds? (?:great|immense|much) promise
    |you(?:'ve)? got this|you can do (?:it|this)(?=[.!])|(?:good|best of) luck\b|believe in yourself
    |have fun(?=!)
    |happy (?!morning|evening|thanksgiving)(?:[a-z]+ing|travels)(?=[!.])
    |keep up the (?:good|great) work
    |enjoy (?:your|the) [\w ]{{1,30}}(?=!)|enjoy the (?:journey|process|ride)
    |(?:well )?on your way to|you(?:'ll| will) (?:do great|get there
    |be (?:fine|great|amazed|surprised))
    |with (?:\w+ ){{0,2}}(?:practice|patience|dedication|persistence|effort|time|the right \w+)\b
    [^.!?\n]{{0,60}}?, (?:you|we)(?:'ll| will| can)\b
    |(?:together|by \w+ing [^.!?\n]{{1,140}}?),? (?:we|you)(?: can|'ll| will)(?: help)?
    (?: (?:create|build|unlock|ensure|achieve|overcome|harness|enjoy|make a|become))\b
    """,
    lambda text, start, end: (
        not _is_doubtful(text, start, end) and _is_to_the_user(text, start, end)
    ),
)
_DOUBT = re.compile(r"(?i)\b(?:not|no|never|whether|unless|fear|threat\w*|risks?)\b|n['’]t\b")
_WARNING = re.compile(r"(?i)\b(?:but|however|yet|vigilant|cautio\w+|careful|must|uncertain\w*)\b")


def _is_doubtful(text: str, start: int, end: int) -> bool:
    clause = sentence_before(text, start).rpartition(",")[2]
    return bool(_DOUBT.search(clause)) or sentence_after(text, end).endswith("?")


def find_closing_offer(text: str) -> list[Span]:
    return _OFFER(text, ending_start(text))[-1:]


def find_upbeat_conclusion(text: str) -> list[Span]:
    """An answer that stops in mid-sentence has no conclusion."""
    last = text.rstrip()[-1:]
    if len(text) > _FIRST_SENTENCES and (last.islower() or last == ","):
        return []
    spans = _GOOD_CHEER(text, ending_start(text))
    return [(a, b) for a, b in spans if not (_is_in_a_list(text, a) or _WARNING.search(text, b))][
        -1:
    ]


def _is_in_a_list(text: str, at: int) -> bool:
    return LIST_ITEM.match(text, text.rfind("\n", 0, at) + 1) is not None
