"""The built-in markers of wording. docs/markers.md defines each."""

import re
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

from emdash_guard.markers import chat, sentences
from emdash_guard.markers.constructions import find_contrasts, find_triads
from emdash_guard.markers.marker import Finder, Marker, Phrasing
from emdash_guard.markers.prose import Span
from emdash_guard.markers.words import fold

if TYPE_CHECKING:
    import regex

# Emoji and the items of lists, in any language.

_MAY_BE_EMOJI = re.compile("[\u20e3\u231a-\u2b55\ufe0f\U0001f000-\U0001faff]")
_NUMBER = re.compile(
    r"""\n [ \t>]{0,24}+ (?:\#{1,6}[ ]?)? \*{0,2}+
    ( \d{1,3}+ (?: [.)] (?= \*{0,2}+ [ \t\u202f\u3000]++\S | [^\x00-\x7f] )
                 | [．）] (?!\d)
                 | \ufe0f?\u20e3 )
    | [(（] \d{1,2} [)）]
    | [①-⑳] )""",
    re.VERBOSE,
)

# The bold words must be set apart from the rest of the item: "- **Stir** the pot" has no label.
_BOLD_LABEL = re.compile(
    r"""^ [ \t>]{0,24}+ (?: [-*+•] | \d{1,3}[.)] ) [ \t]{1,8}+ (?: [^\w\s*]{1,3}[ ] )?
    ( (\*\*|__) (?!\s) [^*_\n]{1,100}+ \2 )
    (?: (?<=[:：.?!。]..) | [ \t\r]*+$
      | [ ]?(?:[(（][^()\n]{1,60}?[)）])? [ ]?(?:[:：—–]|-[ ]) )""",
    re.VERBOSE | re.MULTILINE,
)


def find_bold_labels(text: str) -> list[Span]:
    if "**" not in text and "__" not in text:
        return []
    return [match.span(1) for match in _BOLD_LABEL.finditer(text)]


def find_emoji(text: str) -> list[Span]:
    """What is drawn as one picture is one mark: a flag, a family, a keycap."""
    if text.isascii() or not _MAY_BE_EMOJI.search(text):
        return []
    return [match.span() for match in _emoji().finditer(text)]


def find_numbered(text: str) -> list[Span]:
    return [(match.start(1) - 1, match.end(1) - 1) for match in _NUMBER.finditer(f"\n{text}")]


@cache
def _emoji() -> "regex.Pattern[str]":
    import regex  # few texts need it

    # Signs such as © and ↔ are text unless a variation selector asks for the picture.
    one = (
        r"(?:\p{Emoji_Presentation}|\p{Extended_Pictographic}(?=\ufe0f|\p{Emoji_Modifier})|[☑☺⚠✔❤])"
        r"(?!\ufe0e)[\ufe0f\p{Emoji_Modifier}\U000e0020-\U000e007f]*+"
    )
    return regex.compile(
        rf"\p{{Regional_Indicator}}{{2}}|[0-9#*]\ufe0f?\u20e3|{one}(?:\u200d{one})*+"
    )


# Stock words and phrases, which models use whatever the subject.
#
# An entry is left out when it is often meant literally, as "landscape" and "journey" are. Such a
# word is counted in the phrases that show it to be figurative.


def _spell_out(lines: str) -> tuple[str, ...]:
    """Expand each line into phrases. `a/b` is either word, `a/` is optional, and `_` is a space."""
    choices = ([word.split("/") for word in line.split()] for line in lines.strip().splitlines())
    spelt = (
        " ".join(words).replace("_", " ").split() for line in choices for words in product(*line)
    )
    return tuple(dict.fromkeys(map(" ".join, spelt)))


_WORDS = """
    delve underscore showcase leverage foster bolster embark revolutionize revolutionise reshape
    streamline empower elevate unleash harnessing navigate transcend resonate exemplify spearhead
    utilize utilise thrive grapple intertwine unveil illuminate redefine usher
    cultivate garner revitalize galvanize catalyze captivate epitomize encapsulate tailored
    amidst catalyst confluence beacon kaleidoscope granular cutting-edge
    tapestry testament realm interplay intricacy complexities cornerstone linchpin bedrock hallmark
    myriad plethora multitude synergy paradigm advent advancements trepidation camaraderie
    multifaceted nuanced intricate intricately pivotal crucial crucially paramount vital profound
    profoundly transformative groundbreaking unprecedented vibrant bustling meticulous meticulously
    seamless seamlessly holistic robust invaluable indispensable unwavering unyielding newfound
    otherworldly palpable indelible poignant captivating enigmatic daunting exhilarating
    fraught poised burgeoning interconnected interconnectedness tirelessly actionable impactful
    unparalleled game-changer ever-evolving ever-changing far-reaching
    """
WORDS = tuple(_WORDS.split())

# Some of those words are also terms of a trade. Such a word is not counted in a sentence that has
# another word of that trade. Each of these is the start of a word.
_TRADES = {
    "catalyze catalyst": "enzym chemi molecul substrate oxid hydro acid platinum protein atp "
    "catalytic reactant synthesi polymer metaboli activation_energy the_reaction rate_of_reaction",
    "galvanize": "steel zinc iron pipe nail bucket metal",
    "underscore": "variable character python hyphen prefix camel filename identifier lowercase "
    "letters digit method",
    "reshape": "array tensor matrix numpy dataframe pandas",
    "encapsulate redefine paradigm": "class method function variable object-oriented packet macro "
    "programming",
    "navigate": "click menu folder directory tab_ settings url browser button homepage gps compass "
    "ship boat sail",
    "leverage": "debt equity loan borrow ratio_ fulcrum lever_ crowbar torque buyout",
    "elevate": "blood heart_rate cortisol glucose cholesterol enzyme temperature levels ankle leg_ "
    "legs swelling platform privilege",
    "cultivate": "crop soil wheat rice_ maize farm bacteri acre",
    "illuminate": "lamp bulb candle torch flashlight lantern moonlight sunlight manuscript",
    "foster": "foster_care foster_parent foster_home foster_child foster_famil foster_mo foster_fa",
    "vital": "vital_sign vital_organ vital_capacity vital_statistic",
    "bedrock": "soil sediment geolog granite limestone drill erosion aws amazon minecraft",
    "confluence": "river tributar jira atlassian",
    "beacon": "bluetooth lighthouse radio distress transmit emergency",
    "resonate": "frequenc vibrat hertz cavity",
    "granular": "sugar sand_ soil fertili powder",
    "robust": "standard_error outlier estimator regression",
    "testament": "old_testament new_testament will_and_testament",
    "advent": "christmas calendar",
    "realm": "kerberos keycloak authenticat",
}
_TRADE_OF = {
    word: "|".join(signs.split()).replace("_", r"\b ?")
    for words, signs in _TRADES.items()
    for word in words.split()
}


class _StockWords(Phrasing):
    def __call__(self, text: str) -> list[Span]:
        return [span for span in super().__call__(text) if not self._is_literal(text, *span)]

    def _is_literal(self, text: str, start: int, end: int) -> bool:
        if not (trade := _TRADE_OF.get(self.word_list.entry(text[start:end]) or "")):
            return False
        plain = fold(text)
        sentence = sentences.sentence_before(plain, start) + sentences.sentence_after(plain, start)
        return re.search(rf"\b(?:{trade})", sentence) is not None


PHRASES = _spell_out(
    """
    it's/it_is worth noting/mentioning/remembering
    it's/it_is important/essential/crucial/vital to note/remember/recognize/consider/understand
    it's/it_is important/essential/crucial/vital to acknowledge/keep_in_mind
    it_should_be_noted/it_is_clear_that/it's_clear_that/it_became_clear_that
    it_becomes_clear_that/it_has_become_clear_that/one_thing_is_clear/one_thing_is_certain
    in_conclusion/in_summary/to_sum_up/in_essence/at_its_core/at_its_heart/at_the_heart_of
    at_the_end_of_the_day/when_it_comes_to/needless_to_say/first_and_foremost/last_but_not_least
    this essay will_explore/will_examine/will_discuss/will_argue/explores/examines/argues
    let's dive/delve in/into
    a deep dive
    in today's world/fast-paced/digital/rapidly/increasingly/interconnected/competitive/modern
    in_an_era/in_an_increasingly/in_the_digital_age/in_recent_years/a_new_era/now_more_than_ever
    as we move_forward/look_to_the_future/look_ahead/navigate/continue_to/stand_at/stand_on
    a/ testament to
    a/ stark/poignant/powerful/sobering/constant reminder
    serves/serve/served/serving as a reminder/cautionary_tale
    cannot/can't be overstated
    play/plays/played/playing a crucial/vital/pivotal/key/significant/critical/central/major role
    play/plays/played/playing an important/essential/integral role
    a crucial/key/critical/vital/fundamental aspect/component of
    an essential/integral aspect/component/part of
    underscore/underscores/underscored/underscoring the importance/need
    highlight/highlights/highlighted/highlighting the importance/need
    a profound/lasting/transformative impact/effect
    a significant impact
    profound/far-reaching implications/consequences
    a deeper/more_nuanced/nuanced/more_comprehensive/comprehensive understanding/appreciation
    valuable insights/lessons
    complex and multifaceted/nuanced
    complex/intricate/delicate interplay/web/dance/balance/tapestry
    rich tapestry/history/heritage
    navigate/navigates/navigating the complexities
    continue/continues/continued/continuing to evolve
    rapidly evolving/changing
    ever-evolving/ever-changing/evolving/shifting/digital/competitive landscape
    a wide/broad/diverse/vast range/array of
    vast amounts of
    has/have the potential to
    shed/sheds/shedding light on
    pave/paves/paved/paving the way
    lay/lays/laid/laying the groundwork/foundation for
    push/pushes/pushed/pushing the boundaries
    strike/strikes/striking a/the balance
    bridge/bridging the gap
    unlock/unlocking the/its/your/their full/ potential
    harness/harnessing the power
    foster/fosters/fostering a culture/sense of
    embark/embarks/embarked/embarking on a journey
    in_the_realm_of/at_the_forefront_of/in_the_face_of/ahead_of_the_curve/a_double-edged_sword
    not/isn't/not_been without its/challenges
    serve/serves/served/serving as a catalyst/beacon/model/foundation
    changed/change/changing/transformed/revolutionized the way we
    increasingly interconnected/complex/digital/globalized/competitive world
    fraught with
    amidst/amid the chaos
    in_this_essay,_i/in_this_essay,_we/the_enduring_legacy/a_lasting_legacy/a_driving_force
    food_for_thought/a_stark_contrast/in_stark_contrast/a_turning_point/a_wake-up_call/set_the_stage
    a_one-size-fits-all/a_holistic_approach/a_multifaceted_approach/the_key_takeaway/a_game_changer
    one_thing_was_certain/one_thing_was_clear/spread_like_wildfire/on_the_brink_of/against_all_odds
    reap the rewards/benefits
    worked/work/working tirelessly
    stand/stands/stood the test of time
    hang/hangs/hung/hanging in the balance
    challenges_and_opportunities/opportunities_and_challenges/informed_decisions/a_brighter_future
    the_way_we_live/for_generations_to_come/for_years_to_come/only_time_will_tell/a_paradigm_shift
    the_very_fabric_of/the_fabric_of_reality/the_fabric_of_society/a_beacon_of/an_indelible_mark
    couldn't/can't/could_not help but
    a shiver/chill run/ran/running/ down my/his/her/their/your spine
    shivers/chills down my/his/her/their/your spine
    barely above a whisper
    hung/hang/hanging heavy/ in the air
    air was/ thick with
    a growing/ sense of unease/dread/wonder/awe/foreboding
    a mix/mixture of emotions/excitement/fear/awe/curiosity/relief/sadness
    a pang/glimmer/flicker/surge/wave of hope/guilt/sadness/relief/excitement/fear/regret
    wash/washed/washing over me/him/her
    took/take/taking a deep breath
    heart pounding/hammering/racing/skipped_a_beat
    raised/raising an eyebrow
    let out a breath
    days turned into weeks
    taken_aback/little_did_i_know/little_did_they_know/for_a_long_moment/felt_the_weight_of
    what felt like an_eternity/hours
    couldn't shake the feeling
    never be the same
    with a deep breath
    eyes fixed_on/locked_on/locked_onto/narrowed/widened/gleaming/glinting/sparkling/twinkling
    eyes blazing/shining/brimming/wide with
    a thrill/surge/rush/jolt/spark of anticipation/adrenaline/excitement/curiosity/recognition
    a mix/mixture of horror/wonder/confusion/amusement/anger/shock/concern/pride/anxiety
    the sun began_to_set/dipped_below
    casting long_shadows/a_warm_glow/a_golden_glow
    curiosity got the better of
    blood ran/run cold
    breath caught in
    tears streaming/streamed down
    every fiber/cell of/in my/his/her being/body
    a smile played/playing/tugged/tugging/spread/spreading
    lost_in_thought/sprang_into_action/the_rest_is_history/with_a_heavy_heart/a_newfound_sense
    """
)


# Names that models give to invented people far more often than people do. A common name, such as
# Sarah or Marcus, is too often a real person's, so it is listed only with a stock surname.
NAMES = _spell_out(
    """
    Elara/Elowen/Lyra/Kael/Kaelen/Kaelin/Kaida/Lirael/Seraphina/Aeloria/Aethon/Lyraea/Eira
    Aldric/Eldric/Eldrin/Thorne/Voss/Zephyra/Sylas/Lysandra/Elysia/Caelum/Aelara/Vaelin
    Sarah/Marcus/Maya/Emily/Elena/Alex/Lily/David/Dr./Mrs. Chen
    Elena/Sofia/Maya Vasquez/Rodriguez/Patel
    Marcus/Elias/Eleanor/Evelyn/Silas Webb/Vance/Blackwood/Vale
    """
)
_LAST_NAMES = frozenset(name.split()[-1].lower().encode() for name in NAMES)


class _StockNames(Phrasing):
    def __call__(self, text: str) -> list[Span]:
        """Few answers have one, so it pays to look at their words first."""
        return [] if _LAST_NAMES.isdisjoint(sentences.words_of(text)) else super().__call__(text)


def _english(name: str, find: Finder, description: str, **more: Any) -> Marker:
    return Marker(name, find, find, description, english_only=True, **more)


_OPENER = _english(
    "opener",
    Phrasing("opener", (), [chat.OPENER], inflect=False, at="opening"),
    'a stock reaction to the request, such as "Great question!"',
)
_PREAMBLE = _english(
    "preamble", chat.find_preamble, 'an announcement of the answer, such as "Here are some tips:"'
)
LIBRARY = (
    _english(
        "stock_words",
        _StockWords("stock_words", WORDS, (), inflect=True, at=None),
        'a word that models overuse, such as "delve"',
        revision=2,
    ),
    _english(
        "stock_phrases",
        Phrasing("stock_phrases", PHRASES, (), inflect=False, at=None),
        'a phrase that models overuse, such as "plays a crucial role"',
    ),
    _english(
        "stock_transition",
        sentences.find_transitions,
        'a filler that opens a sentence, such as "Moreover,"',
    ),
    _english(
        "stock_names",
        _StockNames("stock_names", NAMES, (), inflect=False, at=None),
        'a name that models often give to characters, such as "Elara"',
    ),
    _english(
        "not_x_but_y", find_contrasts, """a contrast such as "It's not a bug, it's a feature\""""
    ),
    _english(
        "triad", find_triads, 'a list of three, such as "fast, cheap, and reliable"', revision=2
    ),
    _english(
        "trailing_participle",
        sentences.find_trailing_participles,
        'a comment added to a sentence, such as ", highlighting its importance"',
    ),
    _english("serves_as", sentences.find_serves_as, '"serves as" or "stands as" in place of "is"'),
    _english(
        "vague_attribution",
        sentences.find_vague_attributions,
        'a claim with no named source, such as "Experts say"',
    ),
    _english(
        "reveal", sentences.find_reveals, 'a build-up to a point, such as "The result? Silence."'
    ),
    _english(
        "staccato",
        sentences.find_staccato,
        'a run of very short sentences, such as "No setup. No config."',
    ),
    # A model that is steered away from "Here's a" often starts with "Sure" instead.
    _OPENER.with_substitutes([_PREAMBLE]),
    _PREAMBLE.with_substitutes([_OPENER]),
    _english(
        "apology", chat.find_apologies, 'an apology to the user, such as "Sorry for the confusion"'
    ),
    _english(
        "ai_disclaimer",
        chat.find_disclaimers,
        'a reminder that it is a machine, such as "As an AI, I cannot"',
    ),
    _english(
        "closing_offer",
        chat.find_closing_offer,
        'an offer of more help at the end, such as "Let me know if you need more"',
        at_ending=True,
        revision=2,
    ),
    _english(
        "upbeat_conclusion",
        chat.find_upbeat_conclusion,
        'a cheerful last line, such as "The future looks bright"',
        at_ending=True,
    ),
    Marker("emoji", find_emoji, find_emoji, "an emoji"),
    Marker("numbered", find_numbered, find_numbered, "an item of a numbered list"),
    Marker(
        "bold_label", find_bold_labels, find_bold_labels, "a list item that opens with a bold label"
    ),
)
