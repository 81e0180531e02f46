"""Matching the prompts of two sides, and measuring how each marker differs between them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import numpy as np

from emdash_guard.analysis.compare.counts import (
    PAIR_FIELDS,
    UNKNOWN,
    UNSPACED,
    CountOptions,
    ResponseCounts,
    Setting,
    StageResponses,
    differences,
)
from emdash_guard.analysis.compare.result import (
    Change,
    Direction,
    Pairing,
    Role,
    Side,
    StageContrast,
    WordChange,
)
from emdash_guard.errors import InputError
from emdash_guard.markers.document import Unit
from emdash_guard.markers.language import ENGLISH, main_language
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import too_many_garbled
from emdash_guard.stats import intervals
from emdash_guard.stats.significance import (
    Floats,
    balanced_rates,
    clustered_tally,
    mann_whitney,
    paired_test,
    unpaired_test,
)
from emdash_guard.stats.verdicts import ERROR_RATE

# Choosing which groups of responses to compare, and which of their prompts match.

Clusters = dict[Hashable, list[ResponseCounts]]


@dataclass(frozen=True)
class ResponseGroup:
    """The responses of one stage, in one language, under one setting."""

    stage: str
    language: str
    setting: Setting
    responses: Sequence[ResponseCounts] = field(compare=False)

    @property
    def format(self) -> str | None:
        return dict(self.setting).get("format")


Match = tuple[ResponseGroup, ResponseGroup]


@dataclass
class Plan:
    matches: dict[Match, Role] = field(default_factory=dict)
    controls: dict[Match, tuple[Match, Match]] = field(default_factory=dict)
    """The two controls for a step that changes both weights and prompt format: the two models
    compared in raw format, and one model compared in both formats."""
    unmatched: list[ResponseGroup] = field(default_factory=list)


def plan_matches(stages: Mapping[str, StageResponses]) -> Plan:
    """Each stage against the next, in each language, under each setting that both have."""
    groups = [
        ResponseGroup(stage, language, setting, responses)
        for stage, languages in stages.items()
        for language, settings in languages.items()
        for setting, responses in settings.items()
    ]
    plan = Plan()
    for language in dict.fromkeys(group.language for group in groups):
        sides = [[c for c in groups if (c.stage, c.language) == (s, language)] for s in stages]
        for before, after in pairwise(sides):
            _plan_step(plan, before, after)
    used = {group for match in plan.matches for group in match}
    plan.unmatched = [group for group in groups if group not in used]
    return plan


def _plan_step(plan: Plan, before: list[ResponseGroup], after: list[ResponseGroup]) -> None:
    # Where no setting is shared, the nearest are compared, and the result names the confound.
    apart = {(a, b): len(differences(a.setting, b.setting)) for a, b in product(before, after)}
    fewest = min(apart.values(), default=0)
    nearest = [match for match, distance in apart.items() if distance == fewest]
    has_chat = any(group.format == "chat" for group in (*before, *after))
    for a, b in sorted(nearest, key=_simplest_first):
        is_control = has_chat and a.format == b.format == "raw"
        across_formats = _across_formats(a, b, before, after) if is_control and not fewest else ()
        for step, format_alone in across_formats:
            plan.matches[step] = "step"
            plan.controls[step] = (a, b), format_alone
        plan.matches[a, b] = "raw_control" if is_control else "step"
    for _, format_alone in plan.controls.values():
        plan.matches.setdefault(format_alone, "format_control")


def _simplest_first(match: Match) -> tuple[bool, bool]:
    setting = dict(match[0].setting)
    return bool(setting.get("instruction") or setting.get("system")), match[0].format == "raw"


def _across_formats(
    a: ResponseGroup, b: ResponseGroup, before: list[ResponseGroup], after: list[ResponseGroup]
) -> Iterator[tuple[Match, Match]]:
    """Match a base model in raw format with a chat model in chat format.

    Each match comes with its control, which is the chat model in both formats.
    """
    chat_a, chat_b = _in_chat(a, before), _in_chat(b, after)
    if chat_b and not chat_a:
        yield (a, chat_b), (b, chat_b)
    if chat_a and not chat_b:
        yield (chat_a, b), (chat_a, a)


def _in_chat(raw: ResponseGroup, groups: list[ResponseGroup]) -> ResponseGroup | None:
    return next((c for c in groups if differences(raw.setting, c.setting) == ["format"]), None)


@dataclass(frozen=True)
class Paired:
    """When the sides are paired, both hold the same keys in the same order."""

    a: Clusters
    b: Clusters
    pairing: Pairing
    field: str | None = None


def pair_up(
    a: Sequence[ResponseCounts], b: Sequence[ResponseCounts], pair_by: str | None
) -> Paired:
    """Pair by the prompt, or else by a field that names it, if most of a side is matched so."""
    if pair_by:
        paired = _shared(_by_field(a, pair_by), _by_field(b, pair_by), "field", pair_by)
        if not paired.a:
            raise InputError(f"--pair-by {pair_by}: the two sides have no value of it in common.")
        return paired
    alone = Paired(_cluster(a, _prompt), _cluster(b, _prompt), "none")
    ways = [_shared(alone.a, alone.b, "prompt")] if all(r.prompt for r in (*a, *b)) else []
    ways += [
        _shared(_by_field(a, name), _by_field(b, name), "field", name)
        for name in PAIR_FIELDS
        if _names_prompts(a, name) and _names_prompts(b, name)
    ]
    return next((way for way in ways if _matches_most(way, a, b)), alone)


def _prompt(response: ResponseCounts) -> Hashable:
    if response.prompt:
        return response.earlier_turns, response.prompt
    return next(iter(response.labels.items()), _unmatched(response))


def _unmatched(response: ResponseCounts) -> Hashable:
    """A key that matches no other. The counts come first, so that such keys sort repeatably."""
    return response.counts, *response.sizes.values(), id(response)


def _cluster(side: Sequence[ResponseCounts], key: Callable[[ResponseCounts], Hashable]) -> Clusters:
    clusters: Clusters = defaultdict(list)
    for response in side:
        clusters[key(response)].append(response)
    # Sorted, so that the order of a file's rows cannot move a p that is drawn at random.
    return dict(sorted(clusters.items(), key=lambda item: repr(item[0])))


def _by_field(side: Sequence[ResponseCounts], name: str) -> Clusters:
    return _cluster(side, lambda response: response.labels.get(name) or _unmatched(response))


def _names_prompts(side: Sequence[ResponseCounts], name: str) -> bool:
    """Whether the field has one value for each prompt, unlike a broad category or a row number."""
    if not all(name in response.labels for response in side):
        return False
    both = {(_prompt(response), response.labels[name]) for response in side}
    return len(both) == len({prompt for prompt, _ in both}) == len({label for _, label in both})


def _shared(a: Clusters, b: Clusters, pairing: Pairing, field: str | None = None) -> Paired:
    keys = [key for key in a if key in b]
    return Paired({key: a[key] for key in keys}, {key: b[key] for key in keys}, pairing, field)


def _matches_most(way: Paired, a: Sequence[ResponseCounts], b: Sequence[ResponseCounts]) -> bool:
    return any(
        2 * sum(map(len, kept.values())) > len(side) for kept, side in ((way.a, a), (way.b, b))
    )


# Measuring how every marker differs between two sides.


class _Answers:
    """A side's usable answers as arrays: a row for each answer, a column for each marker."""

    def __init__(self, clusters: Clusters, unit: Unit, markers: int) -> None:
        self._unit, self._markers = unit, markers
        self._kept = kept = {
            key: usable
            for key, responses in clusters.items()
            if (usable := [r for r in responses if not r.missing and r.sizes[unit]])
        }
        answers = [response for usable in kept.values() for response in usable]
        self.counts = np.array([response.counts for response in answers], float).reshape(
            -1, markers
        )
        self.sizes = np.array([response.sizes[unit] for response in answers], float)
        self.rates = intervals.PER * self.counts / self.sizes[:, None]
        self.words = Counter[tuple[int, str]]()
        for answer in answers:
            self.words.update(dict(answer.words))
        samples = np.array([len(usable) for usable in kept.values()], int)
        self.prompts = np.repeat(np.arange(len(kept)), samples)
        blocks = np.split(np.column_stack([self.sizes, self.counts]), samples.cumsum())[:-1]
        self.by_prompt: dict[Hashable, Floats] = dict(zip(kept, blocks, strict=True))
        self.garbled = sum(answer.garbled for answer in answers)
        self._main_language = main_language(answer.answer_language for answer in answers)
        self.languages = Counter(map(self._language, answers))
        self._usable: dict[tuple[bool, bool], _Answers] = {}

    def usable_for(self, marker: Marker, column: int) -> "_Answers":
        """Only the answers in which a count of zero would mean that the habit is absent."""
        if marker.guarded and too_many_garbled(
            self.garbled, int(np.count_nonzero(self.counts[:, column]))
        ):
            return _Answers({}, self._unit, self._markers)
        needs = marker.english_only, marker.at_ending
        if needs not in self._usable:
            usable_answers = {
                key: [answer for answer in answers if self._can_show(marker, answer)]
                for key, answers in self._kept.items()
            }
            is_all = sum(map(len, usable_answers.values())) == len(self.sizes)
            self._usable[needs] = (
                self if is_all else _Answers(usable_answers, self._unit, self._markers)
            )
        return self._usable[needs]

    def _can_show(self, marker: Marker, answer: ResponseCounts) -> bool:
        if marker.at_ending and answer.truncated:
            return False
        return not marker.english_only or self._language(answer) == ENGLISH

    def _language(self, answer: ResponseCounts) -> str:
        return answer.answer_language or self._main_language


_Sides = tuple[_Answers, _Answers]


def measure_contrast(
    a: ResponseGroup, b: ResponseGroup, role: Role, paired: Paired, options: CountOptions
) -> StageContrast:
    """Compare two groups. The p-values are corrected for the number of markers, but not yet for the
    other contrasts."""
    unit = options.per or _natural_unit(a)
    first, second = (_Answers(side, unit, len(options.markers)) for side in (paired.a, paired.b))
    usable_answers = [
        (first.usable_for(marker, column), second.usable_for(marker, column))
        for column, marker in enumerate(options.markers)
    ]
    changes = [_change(m.name, i, *usable_answers[i]) for i, m in enumerate(options.markers)]
    is_paired = paired.pairing != "none"
    prompts = min(map(len, _tested_prompts((first, second), is_paired)))
    least_p = _test(changes, (first, second), usable_answers, is_paired) if prompts else 1.0
    return StageContrast(
        a=_side(a, paired.a, first),
        b=_side(b, paired.b, second),
        role=role,
        language=a.language,
        per=unit,
        pairing=paired.pairing,
        pair_field=paired.field,
        prompts=prompts,
        least_p=least_p,
        confounds=differences(a.setting, b.setting) + _prompt_confounds(paired),
        changes=changes,
    )


def _tested_prompts(sides: _Sides, paired: bool) -> list[list[Hashable]]:
    a, b = (side.by_prompt for side in sides)
    return [[key for key in a if key in b]] * 2 if paired else [list(a), list(b)]


def _prompt_rates(sides: _Sides, usable_answers: list[_Sides], paired: bool) -> list[Floats]:
    """Each side's rates, by prompt and marker. NaN where no answer could show the marker."""
    rows = [{key: n for n, key in enumerate(keys)} for keys in _tested_prompts(sides, paired)]
    rates = [np.full((len(side), len(usable_answers)), np.nan) for side in rows]
    for some in dict.fromkeys(usable_answers):
        columns = [column for column, other in enumerate(usable_answers) if other == some]
        if all(keys := _tested_prompts(some, paired)):
            a, b = ([some[side].by_prompt[key] for key in keys[side]] for side in (0, 1))
            for side, found in enumerate(balanced_rates(a, b, paired=paired)):
                at = [rows[side][key] for key in keys[side]]
                rates[side][np.ix_(at, columns)] = found[:, columns]
    return rates


def _test(
    changes: list[Change], sides: _Sides, usable_answers: list[_Sides], paired: bool
) -> float:
    """Fill in each change's clustered p. Returns the least p that was possible."""
    a, b = _prompt_rates(sides, usable_answers, paired)
    test = paired_test if paired else unpaired_test
    # The square root steadies the variance of counts, so that one prompt does not drown the rest.
    roots = test(*_fill_missing(np.sqrt(a), np.sqrt(b)))
    # Roots also rise when the same marks are spread more evenly, so the rates must differ too.
    plain = test(*_fill_missing(a, b))
    for i in np.flatnonzero(~np.isnan(a).all(axis=0)):
        change = changes[i]
        # The test supports a change only if it points the same way as the reported rates.
        agrees = change.direction == _direction(roots.change[i]) != "same"
        change.clustered_p = roots.p[i] if agrees else 1.0
        change.corrected_p = max(roots.corrected_p[i], plain.p[i]) if agrees else 1.0
    return roots.least_p


def _fill_missing(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """Replace each missing rate with the mean of both sides, so that it favours neither."""
    mean = np.ma.masked_invalid(np.vstack([a, b])).mean(axis=0).filled(0)
    return np.where(np.isnan(a), mean, a), np.where(np.isnan(b), mean, b)


def _natural_unit(group: ResponseGroup) -> Unit:
    unspaced = sum(response.prompt_script in UNSPACED for response in group.responses)
    by_name = group.language[:3].rstrip("-_") in ("ja", "zh", "th")
    return "chars" if by_name or 2 * unspaced > len(group.responses) else "words"


def _direction(change: float) -> Direction:
    if math.isclose(change, 0, abs_tol=1e-9):
        return "same"
    return "up" if change > 0 else "down"


def _change(marker: str, column: int, a: _Answers, b: _Answers) -> Change:
    change = Change(marker, int(a.counts[:, column].sum()), int(b.counts[:, column].sum()))
    change.by_word = _by_word(column, a, b) if a.by_prompt and b.by_prompt else {}
    before, after = (
        clustered_tally(side.counts[:, column], side.sizes, side.prompts)
        if side.by_prompt
        else None
        for side in (a, b)
    )
    if before:
        change.rate_a = _unbounded_if_one_prompt(intervals.rate(before, ERROR_RATE), a)
    if after:
        change.rate_b = _unbounded_if_one_prompt(intervals.rate(after, ERROR_RATE), b)
    if before and after:
        ranked = mann_whitney(a.rates[:, column], b.rates[:, column])
        change.mannwhitney_p, change.rank_biserial = ranked
        change.direction = _direction(b.rates[:, column].mean() - a.rates[:, column].mean())
        if before.marks or after.marks:
            change.ratio = _unbounded_if_one_prompt(
                intervals.ratio(after, before, ERROR_RATE), a, b
            )
    return change


def _by_word(column: int, a: _Answers, b: _Answers) -> dict[str, WordChange]:
    size_a, size_b = (float(side.sizes.sum()) / intervals.PER or 1 for side in (a, b))
    words = {
        key[1]: WordChange(a.words[key], b.words[key], a.words[key] / size_a, b.words[key] / size_b)
        for key in sorted(a.words.keys() | b.words.keys())
        if key[0] == column
    }
    return dict(sorted(words.items(), key=lambda item: -abs(item[1].rate_b - item[1].rate_a)))


def _unbounded_if_one_prompt(estimate: intervals.Estimate, *sides: _Answers) -> intervals.Estimate:
    """With a single prompt the interval is unbounded, since it cannot show how prompts vary."""
    alone = any(len(side.by_prompt) == 1 for side in sides)
    return replace(estimate, low=0.0, high=math.inf) if alone else estimate


def _prompt_confounds(paired: Paired) -> list[str]:
    asked_a, asked_b = (
        {response.prompt for responses in side.values() for response in responses} - {""}
        for side in (paired.a, paired.b)
    )
    if not (asked_a and asked_b) or (asked_a == asked_b and paired.pairing != "none"):
        return []
    return ["prompts" if paired.pairing == "none" else "wording"]


def _side(group: ResponseGroup, clusters: Clusters, answers: _Answers) -> Side:
    kept = [response for responses in clusters.values() for response in responses]
    missing = [response.missing for response in kept]
    return Side(
        name=group.stage,
        read_from=", ".join(dict.fromkeys(r.read_from for r in kept if r.read_from)) or None,
        setting=dict(group.setting),
        prompts=len(clusters),
        responses=len(kept),
        answered=len(answers.sizes),
        empty=missing.count("empty"),
        reasoning_only=missing.count("reasoning_only"),
        no_prose=missing.count(None) - len(answers.sizes),
        truncated=sum(response.truncated for response in kept),
        garbled=sum(response.garbled for response in kept),
        other_script=sum(
            response.answer_script != response.prompt_script
            for response in kept
            if UNKNOWN not in (response.answer_script, response.prompt_script)
        ),
        other_languages={k: n for k, n in answers.languages.most_common() if k != ENGLISH},
        unshared=len(group.responses) - len(kept),
        size=int(answers.sizes.sum()),
    )
