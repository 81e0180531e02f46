"""Which language an answer is in, so that an English-only marker does not pass other languages."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache

ENGLISH = "English"
UNNAMED = "a language other than English"
"""The name for text that is clearly not English, and is none of the languages below."""

# Where languages share a script, their common words tell them apart. The codes are wordfreq's.
_BY_WORDS = {
    "LATIN": {
        "en": ENGLISH, "ca": "Catalan", "cs": "Czech", "da": "Danish", "de": "German",
        "es": "Spanish", "fi": "Finnish", "fil": "Filipino", "fr": "French", "hu": "Hungarian",
        "id": "Indonesian", "is": "Icelandic", "it": "Italian", "lt": "Lithuanian",
        "lv": "Latvian", "ms": "Malay", "nb": "Norwegian", "nl": "Dutch", "pl": "Polish",
        "pt": "Portuguese", "ro": "Romanian", "sh": "Serbo-Croatian", "sk": "Slovak",
        "sl": "Slovenian", "sv": "Swedish", "tr": "Turkish", "vi": "Vietnamese",
    },
    "CYRILLIC": {"ru": "Russian", "uk": "Ukrainian", "bg": "Bulgarian", "mk": "Macedonian"},
    "ARABIC": {"ar": "Arabic", "fa": "Persian", "ur": "Urdu"},
}  # fmt: skip
_NAMED_AS_THEIR_SCRIPT = (
    "ARMENIAN BENGALI GEORGIAN GREEK GUJARATI HEBREW KANNADA KHMER LAO MALAYALAM SINHALA TAMIL "
    "TELUGU THAI TIBETAN"
)
_BY_SCRIPT = {script: script.title() for script in _NAMED_AS_THEIR_SCRIPT.split()} | {
    "CJK": "Chinese", "HIRAGANA": "Japanese", "KATAKANA": "Japanese", "HANGUL": "Korean",
    "DEVANAGARI": "Hindi", "GURMUKHI": "Punjabi", "ETHIOPIC": "Amharic", "MYANMAR": "Burmese",
}  # fmt: skip
_LETTERS_IN_A_WORD = {
    "CJK": 1.5, "HIRAGANA": 2.5, "KATAKANA": 4, "THAI": 4, "LAO": 4, "KHMER": 4, "MYANMAR": 4,
}  # fmt: skip
"""For the scripts that put no space between words."""

_ONLY_ENGLISH = frozenset(
    "the and of that with you your this these from have has it its it's they their there which "  # noqa: SIM905
    "what when how would can not be she his were been are or but if about than".split()
)
_SHARE_OF_ONLY_ENGLISH = 0.12
_FEWEST_WORDS = 4
_FEWEST_WORDS_UNNAMED = 10
_FEWEST_OWN_WORDS = 3
# On the Zipf scale, where a word at 3 occurs once in a million words, and at 6 once in a thousand.
_COMMON, _RARE = 4.2, 3.3
_LEAD_OVER_ENGLISH = 5.0
_LEAST_COMMON_SHARE = 0.4
_LEAST_RUNNING_SHARE = 0.3

_WINDOW, _SHORT_WINDOW = 500, 200
_QUOTED = re.compile(r"""["“*(][^"“”*()\n]{1,200}+["”*)]|(?<!\w)['‘][^\n]{1,200}?['’](?!\w)""")
_CLAUSE_END = re.compile(r"[\n.!?,;:|/()\[\]\"“”„«»*•—–،؟]| - ")
_SENTENCE_END = re.compile(r"[^\W\d_] ?[.!?](?!\w)")
_LETTERS = re.compile(r"[^\W\d_]+(?:['’](?:s|t|d|m|ll|re|ve)\b)?")
_LATIN = re.compile("[a-zA-Z\xc0-\u024f\u1e00-\u1eff]+")
_OTHER_SCRIPT = re.compile("[\u0370-\u1dff\u1f00-\u1fff\u2c00-\ud7ff]")


def is_english(text: str) -> bool | None:
    """None where the text has too few words to tell."""
    language = language_of(text)
    return None if language is None else language == ENGLISH


def language_of(text: str) -> str | None:
    """The language of most of this prose, such as "German". None with too few words to tell."""
    text = _excerpt(text)
    if _is_plainly_english(text):
        return ENGLISH
    # Looking words up is slow, and a few lines settle a long text that has no English in it.
    if len(text) > 2 * _SHORT_WINDOW and len(_ONLY_ENGLISH.intersection(text.split())) < 2:
        middle = (len(text) - _SHORT_WINDOW) // 2
        language = _language(text[middle : middle + _SHORT_WINDOW])
        if language not in (None, ENGLISH, UNNAMED):
            return language
    # English that quotes another language is English.
    unquoted, quotes = _QUOTED.subn(" ", text)
    if quotes and not _ONLY_ENGLISH.isdisjoint(unquoted.lower().split()):
        return ENGLISH if _is_plainly_english(unquoted) else _language(unquoted)
    return _language(text)


def main_language(languages: Iterable[str | None]) -> str:
    """English if at least half are English, or else the most common other language.

    Callers assume this language for answers that are too short to tell.
    """
    told = Counter(filter(None, languages))
    is_mostly_english = 2 * told[ENGLISH] >= told.total()
    del told[ENGLISH]
    return ENGLISH if is_mostly_english else told.most_common(1)[0][0]


def _language(text: str) -> str | None:
    text = unicodedata.normalize("NFKC", text)
    script, words = _main_script(text) if _OTHER_SCRIPT.search(text) else ("LATIN", 0)
    if script == "LATIN":
        return _latin_language(text)
    if words < _FEWEST_WORDS:
        return None
    if script in _BY_WORDS:
        return _likeliest(_LETTERS.findall(text.casefold()), script)[0]
    return _BY_SCRIPT.get(script, UNNAMED)


def _excerpt(text: str) -> str:
    """A long text's start, middle and end."""
    if len(text) <= 3 * _WINDOW:
        return text
    middle = (len(text) - _WINDOW) // 2
    return f"{text[:_WINDOW]} {text[middle : middle + _WINDOW]} {text[-_WINDOW:]}"


def _is_plainly_english(text: str) -> bool:
    """A quick test that recognises nearly all English without loading a word list."""
    words = text.lower().split()
    english = list(filter(_ONLY_ENGLISH.__contains__, words))
    # Other scripts may have no spaces, so their characters add to the size.
    size = len(words) + (len(text) - len(text.encode("ascii", "ignore"))) / 2
    return len(set(english)) > 1 and len(english) >= _SHARE_OF_ONLY_ENGLISH * size


def _main_script(text: str) -> tuple[str, float]:
    """The script that most words are in, and about how many they are."""
    words: dict[str, float] = defaultdict(float)
    for character, times in Counter(text).items():
        if (script := _script(character)) in _LETTERS_IN_A_WORD:
            words[script] += times / _LETTERS_IN_A_WORD[script]
    for word in text.split():
        script = _script(word[len(word) // 2])
        is_symbol = script == "GREEK" and len(word) == 1
        if script and script not in _LETTERS_IN_A_WORD and not is_symbol:
            words[script] += 1
    if words["HIRAGANA"] + words["KATAKANA"] > words["CJK"] / 20:
        words["HIRAGANA"] += words.pop("KATAKANA") + words.pop("CJK")
    # Every language borrows names and terms in Latin letters, so those count for less.
    words["LATIN"] = sum(1 if word.islower() else 0.5 for word in _LATIN.findall(text))
    return max(words.items(), key=lambda item: (item[1], item[0] == "LATIN"))


@lru_cache(maxsize=10_000)
def _script(character: str) -> str:
    """Unicode's name for a letter begins with its script."""
    is_letter = unicodedata.category(character) in ("Lu", "Ll", "Lo", "Mn", "Mc")
    return unicodedata.name(character, "").partition(" ")[0] if is_letter else ""


def _latin_language(text: str) -> str | None:
    words = _running_words(text)
    # A long list of names holds a few small words, as in "Santiago de Cuba".
    if len(words) < max(_FEWEST_WORDS, _LEAST_RUNNING_SHARE * len(_LETTERS.findall(text))):
        return None
    language, zipfs = _likeliest(words, "LATIN")
    english = [_common_words("LATIN").get(word, {}).get(ENGLISH, _RARE) for word in words]
    is_known = sum(zipf > _RARE for zipf in zipfs) >= _LEAST_COMMON_SHARE * len(words)
    if language == ENGLISH and is_known:
        return ENGLISH
    own = {word for word, a, b in zip(words, zipfs, english, strict=True) if a > b + 1}
    lead = sum(zipfs) - sum(english)
    if is_known and len(own) >= _FEWEST_OWN_WORDS and lead >= _LEAD_OVER_ENGLISH:
        return language
    unknown = [word for word, zipf in zip(words, english, strict=True) if zipf == _RARE]
    is_foreign = len(set(unknown)) >= _FEWEST_WORDS_UNNAMED and len(unknown) > 0.85 * len(words)
    # A shell command is foreign too, but it is no sentence.
    return UNNAMED if is_foreign and _SENTENCE_END.search(text) else None


def _running_words(text: str) -> list[str]:
    """The words of sentences, in lower case. Names and list items do not show a language."""
    running = []
    lines = (text.lower() if text.isupper() else text).splitlines()
    sentences = [s for s in lines if len(_LETTERS.findall(s)) > 4 or _SENTENCE_END.search(s)]
    for clause in _CLAUSE_END.split("\n".join(sentences)):
        words = _LETTERS.findall(" ".join(w for w in clause.split() if "_" not in w))
        lower = [word for word in words if word.islower()]
        if len(words) > 2 and 2 * len(lower) >= len(words) - 1:
            running += lower if words[0].islower() else [words[0], *lower]
    return [word.replace("İ", "i").replace("’", "'").casefold() for word in running]


def _likeliest(words: list[str], script: str) -> tuple[str, list[float]]:
    """The language in which these words are commonest, and how common each is in it."""
    common = _common_words(script)
    scores = dict.fromkeys(_BY_WORDS[script].values(), 0.0)
    for word in set(words) & common.keys():
        for language, zipf in common[word].items():
            scores[language] += zipf - _RARE
    best = max(scores, key=scores.__getitem__)
    return best, [common.get(word, {}).get(best, _RARE) for word in words]


@cache
def _common_words(script: str) -> dict[str, dict[str, float]]:
    """Each common word's Zipf frequency, by language."""
    import wordfreq

    files = wordfreq.available_languages("small")
    common: dict[str, dict[str, float]] = defaultdict(dict)
    for code, language in _BY_WORDS[script].items():
        # Rarer words are kept for English, so doubtful text counts as English. Unlike wordfreq's
        # other functions, `read_cBpack` does not keep the whole list in memory.
        least = _RARE if language == ENGLISH else _COMMON
        for rank, words in enumerate(wordfreq.read_cBpack(files[code])):
            if (zipf := wordfreq.cB_to_zipf(-rank)) > least:
                for word in words:
                    common[word][language] = zipf
    return dict(common)
