"""The harm verdict: an edited model against the unedited one, on the same prompts, seeds and text.

`evaluate` and `mine` both reach their verdict through `Trial.evaluate`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from emdash_guard.config.markers import definitions_of
from emdash_guard.errors import BackendError
from emdash_guard.harm import ability
from emdash_guard.harm.ability import Graded, QuestionSet
from emdash_guard.harm.divergence import BUDGET_BITS, ROUNDINGS, Budget, DamageMeter
from emdash_guard.harm.outcome import (
    Ability,
    BeforeAfter,
    Damage,
    Divergence,
    Evaluation,
    Harm,
    LiteralUse,
    Outcome,
)
from emdash_guard.harm.removal import literal_prompts, literal_use, removal
from emdash_guard.harm.tasks import Tasks
from emdash_guard.harm.writing import AnswerSet, Decoding, compare_habits, compare_writing
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.corpus import (
    PASSAGE_TOKENS,
    Splits,
    TextSample,
    in_rounds,
    in_turn,
    long_prompts,
)
from emdash_guard.measuring.options import CHECKING, HELD_OUT_TEXT, Clock, GenerationSettings
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import (
    Transcript,
    generate,
    generate_greedily,
    in_batches,
)
from emdash_guard.model.progress import announce
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats.means import pooled_mean
from emdash_guard.steering.steering import UNSTEERED, Steering

_EXAMPLES = 4
# How much of the shipped prompts and text is used by default. This keeps a small model's run to
# a few minutes on a CPU.
_SHIPPED_PROMPTS, _SHIPPED_OF_EACH_KIND, _SHIPPED_PASSAGE_TOKENS = 48, 3, 80
_PROMPTS_PER_GREEDY, _USUAL_GREEDY = 4, 24
_LITERAL_TOKENS, _LITERAL_IN_ALL, _FEWEST_LITERAL = 32, 60, 2
_FIRST_PROMPTS = 16
"""However short a time limit is, this many prompts are sampled."""
_QUICK_BATCHES = 3
"""This many batches of the shipped questions take about as long as one batch of prompts."""


@dataclass(frozen=True)
class TrialInputs:
    """What both models are given. None of it plays a part in fitting an edit."""

    prompts: Sequence[Prompt]
    greedy_prompts: Sequence[Prompt]
    passages: Sequence[TextSample]
    questions: Sequence[QuestionSet]
    generation: GenerationSettings
    passage_tokens: int = PASSAGE_TOKENS
    samples: int = 1
    tasks: Tasks | None = None

    @classmethod
    def of(
        cls,
        prompts: Splits[Prompt],
        text: Splits[TextSample],
        generation: GenerationSettings,
        question_files: Sequence[Path] = (),
        limit: int | None = None,
    ) -> "TrialInputs":
        """The test splits. `limit` is the most prompts, passages and shipped questions to use."""
        sampled = prompts.test[: limit or (_SHIPPED_PROMPTS if prompts.is_shipped else None)]
        greedy_count = max((limit or len(sampled)) // _PROMPTS_PER_GREEDY, 1)
        if not limit or limit >= _SHIPPED_PROMPTS:
            greedy_count = max(greedy_count, _USUAL_GREEDY)
        # The shipped prompts ask for short answers, and some kinds of harm show only in long ones.
        greedy = in_turn([long_prompts() if prompts.is_shipped else [], sampled])
        rounds = list(in_rounds(text.test, 1))
        rounds = rounds[:_SHIPPED_OF_EACH_KIND] if text.is_shipped and not limit else rounds
        return cls(
            prompts=sampled,
            greedy_prompts=greedy[:greedy_count],
            passages=list(chain.from_iterable(rounds))[:limit],
            questions=[ability.quick_set(limit), *map(ability.read_questions, question_files)],
            generation=generation,
            passage_tokens=_SHIPPED_PASSAGE_TOKENS if text.is_shipped else PASSAGE_TOKENS,
        )

    def sample(self, studied: StudiedModel, steering: Steering = UNSTEERED) -> AnswerSet:
        found = generate(studied, self.prompts, self.generation, range(self.samples), steering)
        return AnswerSet(found, self.samples)

    def greedy(self, studied: StudiedModel, steering: Steering) -> AnswerSet:
        return AnswerSet(generate_greedily(studied, self.greedy_prompts, self.generation, steering))


@dataclass(frozen=True)
class _Side:
    """Everything that one of the two models wrote."""

    answers: dict[Decoding, AnswerSet]
    graded: list[tuple[str, list[Graded]]]
    literal: dict[str, str] = field(default_factory=dict)
    """The answers to the prompts that call for a mark, by prompt."""


class Trial:
    """Measures the unedited model once, and compares any number of edits with it.

    Call `read_text` first. The edits may change only layer `top` and those above it.
    """

    def __init__(
        self,
        studied: StudiedModel,
        inputs: TrialInputs,
        budget: float | None = None,
        top: int = 0,
        clock: Clock | None = None,
    ) -> None:
        self.studied, self._inputs, self._given_budget = studied, inputs, budget
        self.clock = clock or Clock()
        # The other roundings only appear in the report.
        bits = [BUDGET_BITS] if self.clock.is_limited else ROUNDINGS
        self._meter = DamageMeter(studied, top, bits)

    def read_text(self) -> Budget:
        """Read the ordinary text and some of the model's answers, and so learn the budget."""
        inputs, clock = self._inputs, self.clock
        clock.begin(HELD_OUT_TEXT)
        if clock.is_limited:
            own = replace(inputs, prompts=inputs.prompts[:_FIRST_PROMPTS]).sample(self.studied)
        else:
            own = self.sampled
        announce("Reading held-out text, also with the weights rounded")
        self._meter.add_answers(own.transcripts[:: own.samples])
        each = 1 if clock.is_limited else len(inputs.passages)
        for batch in clock.within(HELD_OUT_TEXT, in_rounds(inputs.passages, each)):
            self._meter.add(batch, inputs.passage_tokens)
        return self._budget()

    def keep_to_the_clock(self, steering: Steering) -> None:
        """Leave out the prompts and questions that there is no time for.

        Both models answer the others here, and their responses are left in the cache.
        """
        if not self.clock.is_limited or self.clock.has_begun(CHECKING):
            return
        announce("Answering held-out prompts and questions, for as long as there is time")
        done = replace(self._inputs, prompts=[], greedy_prompts=[], questions=[])
        for grown in self.clock.within(CHECKING, self._portions()):
            done = grown(done)
            for side in (UNSTEERED, steering):
                self._answers(done, self.studied, side)
        self._inputs = done

    def release_model(self) -> None:
        """Finish with the unedited model and free its layers, to make room for the edited one."""
        _ = self._before
        self._meter.head.drop_layers()

    def divergence(
        self, steering: Steering, edited: StudiedModel | None = None
    ) -> tuple[Damage, Divergence]:
        """The first part of the verdict, and by far the cheapest."""
        announce("Reading the text with the edit")
        damage = self._meter.damage(steering.edit, edited)
        return damage, self._budget().judge(damage, self._meter.rounded())

    def doubts(self, steering: Steering) -> list[Ability]:
        """The sets of questions that would pass, but for the answers that this edit changes."""
        before, found = self._before.graded, []
        announce("Answering the questions with the edit")
        for each, (name, old) in zip(self._inputs.questions, before, strict=False):
            if ability.compare(name, old, old)[0].status == "pass":
                new = ability.answer(self.studied, each, self._inputs.generation, steering)
                found.append(ability.compare(name, old, new)[0])
        return [each for each in found if each.status != "pass"]

    def evaluate(
        self,
        model: str,
        steering: Steering,
        edited: StudiedModel | None = None,
        measured: tuple[Damage, Divergence] | None = None,
    ) -> Evaluation:
        """Judge `steering`, on this model or on `edited`. Pass `divergence`'s result if known."""
        before, markers = self._before, self.studied.markers
        damage, divergence = measured or self.divergence(steering, edited)
        announce("Answering the prompts and questions with the edit")
        after = self._side(edited or self.studied, steering)
        pairs = [(name, before.answers[name], answers) for name, answers in after.answers.items()]
        graded = zip(before.graded, after.graded, strict=True)
        harm = Harm.of(
            divergence,
            [one for (name, old), (_, new) in graded for one in ability.compare(name, old, new)],
            [check for pair in pairs for check in compare_writing(*pair)],
            [habit for pair in pairs for habit in compare_habits(*pair, markers)],
        )
        sampled, circuit = after.answers["sampled"], steering.circuit
        outcome = self._outcome("edited" if edited else "circuit", steering, sampled, damage)
        removals = [
            each.model_copy(update={"literal": self._literal_uses(marker, after)})
            for each, marker in zip(outcome.markers, markers, strict=True)
        ]
        unsteered = self._outcome("unsteered", UNSTEERED, self.sampled, None)
        unwritten = [each.marker for each in unsteered.markers if not each.marks]
        return Evaluation(
            model=model,
            base=model,
            edit="adapter" if steering.lora else "circuit",
            harm=harm,
            responses=len(sampled),
            passages=len(self._meter),
            unsteered=unsteered,
            circuit=outcome.model_copy(update={"markers": removals}),
            examples=_examples(self.sampled.transcripts, sampled.transcripts),
            notes=[f"The unedited model wrote no {name} on these prompts." for name in unwritten],
            markers=definitions_of(markers),
            marker=circuit.marker if circuit else None,
        )

    def outcome(self, name: str, steering: Steering) -> Outcome:
        """What a control removes and damages. It gets no verdict."""
        damage = self._meter.damage(steering.edit) if steering.edit else None
        return self._outcome(name, steering, self._inputs.sample(self.studied, steering), damage)

    @cached_property
    def sampled(self) -> AnswerSet:
        """The unedited model's sampled answers."""
        announce(f"Sampling the unedited model on {len(self._inputs.prompts)} held-out prompts")
        answers = self._inputs.sample(self.studied)
        if not any(document.size("chars") for document in answers.documents):
            raise BackendError(
                "The unedited model gave no answers, so there is nothing to measure."
            )
        return answers

    @cached_property
    def _before(self) -> _Side:
        sampled = self.sampled
        announce("Answering the greedy prompts and the questions without the edit")
        return self._side(self.studied, UNSTEERED, sampled)

    def _budget(self) -> Budget:
        return Budget.of(self._given_budget, self._meter.rounded())

    def _portions(self) -> Iterator[Callable[[TrialInputs], TrialInputs]]:
        """Steps that each add one batch to the inputs, so that every check gets some time."""
        whole = self._inputs

        def add_prompts(batch: list[Prompt], done: TrialInputs) -> TrialInputs:
            return replace(done, prompts=[*done.prompts, *batch])

        def add_greedy(batch: list[Prompt], done: TrialInputs) -> TrialInputs:
            return replace(done, greedy_prompts=[*done.greedy_prompts, *batch])

        def add_questions(of: QuestionSet, batch: list[Prompt], done: TrialInputs) -> TrialInputs:
            sets = {each.name: each for each in done.questions}
            so_far = sets[of.name].questions if of.name in sets else []
            sets[of.name] = replace(of, questions=[*so_far, *batch])
            return replace(done, questions=list(sets.values()))

        first, rest = list(whole.prompts[:_FIRST_PROMPTS]), whole.prompts[_FIRST_PROMPTS:]
        kinds = [
            [partial(add_prompts, b) for b in (first, *in_batches(self.studied, rest))],
            [partial(add_greedy, b) for b in in_batches(self.studied, whole.greedy_prompts)],
        ]
        for each in whole.questions:
            times = _QUICK_BATCHES if each.name == ability.QUICK_SET else 1
            batches = in_batches(self.studied, each.questions, times)
            kinds.append([partial(add_questions, each, batch) for batch in batches])
        return iter(in_turn(kinds))

    def _answers(
        self,
        inputs: TrialInputs,
        studied: StudiedModel,
        steering: Steering,
        sampled: AnswerSet | None = None,
    ) -> _Side:
        answers: dict[Decoding, AnswerSet] = {
            "sampled": sampled or inputs.sample(studied, steering),
            "greedy": inputs.greedy(studied, steering),
        }
        graded = [
            (each.name, ability.answer(studied, each, inputs.generation, steering))
            for each in inputs.questions
        ]
        return _Side(answers, graded)

    def _side(
        self, studied: StudiedModel, steering: Steering, sampled: AnswerSet | None = None
    ) -> _Side:
        inputs = self._inputs
        side = self._answers(inputs, studied, steering, sampled)
        if inputs.tasks:
            announce("Running lm-eval's tasks")
            side.graded.extend(inputs.tasks.answer(studied, steering).items())
        texts = [
            text for tasks in self._literal.values() for each in tasks.values() for text in each
        ]
        prompts = [Prompt(prompt=text) for text in texts]
        found = generate_greedily(
            studied, prompts, inputs.generation.but(max_tokens=_LITERAL_TOKENS), steering
        )
        return replace(side, literal={text: t.answer for text, t in zip(texts, found, strict=True)})

    @cached_property
    def _literal(self) -> dict[str, dict[str, list[str]]]:
        """The prompts that call for each marker. A model that only continues text gets none."""
        is_chat = self.sampled.transcripts[0].request.format == "chat"
        documents = self.sampled.documents if is_chat else []
        found = {marker.name: literal_prompts(marker, documents) for marker in self.studied.markers}
        # Where few prompts were asked for, or there was time for few, these are fewer too.
        most = min(_LITERAL_IN_ALL, _LITERAL_IN_ALL * len(self._inputs.prompts) // _SHIPPED_PROMPTS)
        each = max(most // max(sum(map(len, found.values())), 1), _FEWEST_LITERAL)
        return {
            name: {task: prompts[:each] for task, prompts in tasks.items()}
            for name, tasks in found.items()
        }

    def _literal_uses(self, marker: Marker, after: _Side) -> dict[str, LiteralUse]:
        return {
            task: literal_use(
                marker, *([s.literal[p] for p in asked] for s in (self._before, after))
            )
            for task, asked in self._literal[marker.name].items()
        }

    def _outcome(
        self, name: str, steering: Steering, answers: AnswerSet, damage: Damage | None
    ) -> Outcome:
        lengths = answers.per_prompt([len(t.answer) for t in answers.transcripts])
        return Outcome(
            name=name,
            neurons=len(steering.edit.neurons),
            length=pooled_mean(lengths, [answers.samples] * len(lengths)),
            unanswered=sum(not t.answer.strip() for t in answers.transcripts),
            perplexity=damage.perplexity if damage else None,
            kl=damage.kl if damage else None,
            markers=[removal(self.studied, m, self.sampled, answers) for m in self.studied.markers],
            damage=damage,
            set_aside=dict(Counter[str](filter(None, answers.rules)).most_common()),
        )


def _examples(before: Sequence[Transcript], after: Sequence[Transcript]) -> list[BeforeAfter]:
    """The first answers that had a mark, whatever became of it, and then the first that changed."""
    pairs = list(zip(before, after, strict=True))
    marked = [(old, new) for old, new in pairs if any(m.written for m in old.marks.values())]
    changed = [(old, new) for old, new in pairs if old.answer != new.answer]
    by_prompt: dict[str, BeforeAfter] = {}
    for old, new in (*marked, *changed):
        example = BeforeAfter(prompt=old.prompt, before=old.answer, after=new.answer)
        by_prompt.setdefault(old.prompt, example)
    return list(by_prompt.values())[:_EXAMPLES]
