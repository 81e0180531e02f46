"""The built-in markers of wording. docs/markers.md defines each."""

import re
from dataclasses import replace
from functools import cache
from itertools import product
from typing import TYPE_CHECKING

from emdash_guard.markers.constructions import find_contrasts, find_triads
from emdash_guard.markers.marker import Marker, custom_marker
from emdash_guard.markers.prose import Span

if TYPE_CHECKING:
    import regex

# What a chat model says to the user before its answer, and after it.

_START = r"(?i)\A[^\w\"“'‘]{0,12}+(?:(?:oh|ah|wow|well|hey|hi|hello)(?: there)?[,!] )?\K"
# The words must stand alone: "Sure enough" and "Certainly the best" are ordinary prose.
_STOP = r"(?=[*_]{0,2}(?:[!.,:]|\s?[—–]| -|\s?\p{So}|$))"
_PRAISE = (
    r"(?:(?:really|very|truly|such an?) )?(?:great|good|excellent|fantastic|wonderful|interesting"
    r"|fascinating|brilliant|insightful|thoughtful|fun|lovely|amazing|awesome|exciting|intriguing"
    r"|important|smart|fair|nice|perfect|beautiful|delightful)"
)

OPENERS = (
    _START
    + r"(?:(?:sure(?: thing)?|certainly|absolutely|of course(?!,(?! (?:here|i['’]|i can|let)))"
    r"|definitely|gladly|no problem|got it|you bet|you got it"
    r"|(?:okay|ok|alright)(?=[,!.] (?:here|let))"
    rf"|(?:you['’]re|you are) (?:absolutely|completely|totally|so|quite) right){_STOP}"
    r"|(?:i['’]d be|i would be|i['’]m|i am|i['’]ll be) (?:more than )?(?:happy|glad|delighted) "
    r"(?:to|you asked)\b|(?:happy|glad|i['’]d love) to help\b|i can (?:certainly |definitely )?help"
    r"|i love (?:this|that|your) (?:question|idea)|thank(?:s| you) for (?:asking|sharing|reaching "
    r"out|(?:the|your|this) (?:\w+ )?question))",
    _START + rf"(?:what|(?:that|this)(?:['’]s| is| sounds like)|such) an? {_PRAISE}"
    r"(?:,? (?:and )?[\w-]+)?? (?:question|idea|point|topic|request|prompt|observation|plan)s?\b",
    _START + rf"{_PRAISE} (?:question|idea|point|choice|catch|observation)s?{_STOP}",
    _START + rf"that(?:['’]s| is| sounds) {_PRAISE}{_STOP}",
    _START + r"(?:here(?:['’]s| is)|below is) (?:an?|your|the|my) (?:[\w,'’-]+ ){0,4}?"
    r"(?:essay|story|poem|draft|version|rewrite|attempt|response|e-?mail|letter|message|post"
    r"|description|paragraph)\b(?=[^\n]{0,200}:[ *]*$)",
)

# An offer inside quotation marks is not counted, since a character in a story says it.
CLOSING_OFFERS = (
    r"(?i)\b(?:let me know(?<=(?:^|[^\w ] ?|\b(?:please|just|and|or|so|but|do|to) )let me know)"
    r"(?: if| whether| wh\w+| how| and\b|(?=[.!,]))"
    r"|(?:would|do) you (?:like|want|need) (?:me to|(?:any |some )?(?:more|help|further|another))"
    r"|would you like(?: an?| some| to (?:know|hear|see|explore|learn|go|dive|discuss))"
    r"|want me to(?=[^.!\n]{1,200}\?)"
    r"|(?:shall|should) i(?<=(?:^|[.!?,—] ?)\w+ i)(?= [^.!\n]{1,200}\?)"
    r"|if you(?:['’]d| would)? (?:like|want|need|wish|prefer|share|tell me)[^.!?\n]{0,120}?"
    r" i(?: can| could|['’]ll| will|['’]m happy|['’]d be)"
    r"|i c(?:an|ould) [^.!?\n]{1,120}? "
    r"if (?:you(?:['’]d| would)? (?:like|want)|(?:that|it) (?:would )?help)"
    r"|(?:feel free|don['’]t hesitate|do not hesitate) to "
    r"(?:ask|reach out|let me|tell me|share more)"
    r"|(?:happy|glad|i['’]m here|i am here) to (?:help|assist|elaborate|expand|adjust|revise)"
    r"|hope (?:this|that|it|these\s?\w*) helps?|is there anything else"
    r"|(?:can|may) i (?:help|assist)"
    r"|just (?:ask(?=[.!])|say the word))\b"
    r"(?![^\"“”\n]{0,200}+(?<=\S)[\"”])",
)


# Emoji and numbered list items, in any language.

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


_ENGLISH_ONLY = (
    custom_marker("stock_words", words=WORDS, inflect=True, check=False),
    custom_marker("stock_phrases", words=PHRASES, check=False),
    Marker("not_x_but_y", find_contrasts, find_contrasts),
    Marker("triad", find_triads, find_triads),
    custom_marker("opener", pattern=OPENERS, at="opening", check=False),
    custom_marker("closing_offer", pattern=CLOSING_OFFERS, at="ending", check=False),
)
LIBRARY = (
    *(replace(marker, english_only=True) for marker in _ENGLISH_ONLY),
    Marker("emoji", find_emoji, find_emoji),
    Marker("numbered", find_numbered, find_numbered),
)
