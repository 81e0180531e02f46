"""Stock words and phrases: ornament that models reach for whatever the subject.

An entry is left out when it is often meant literally, as "landscape" and "journey" are. Such a
word is counted in the phrases that show it to be figurative.
"""

from itertools import product


def _spell_out(lines: str) -> tuple[str, ...]:
    """A phrase a line. `a/b` is either word, `a/` is that word or none, and `_` is a space."""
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
