"""Habits during training: a callback that measures them, and a reward that lowers them."""

import inspect
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from transformers import AutoTokenizer, TrainerCallback

from emdash_guard.analysis.reward import HabitReward
from emdash_guard.backends.base import Backend
from emdash_guard.backends.local import loaded_backend
from emdash_guard.config.markers import read_markers
from emdash_guard.errors import BackendError, EmdashError, InputError
from emdash_guard.gate.cases import Case, load_suite, suite_files
from emdash_guard.gate.result import Result
from emdash_guard.gate.runner import Runner
from emdash_guard.markers.built_in import find_marker, with_built_in
from emdash_guard.markers.marker import Marker
from emdash_guard.model.loading import check_round_trip
from emdash_guard.report.blocks import printable
from emdash_guard.report.run.wording import check_sentence

_T = TypeVar("_T")
_Markers = str | Path | Mapping[str, Marker]


def habit_reward(markers: _Markers | Iterable[_Markers], *, min_words: int = 8) -> HabitReward:
    """A reward function for TRL's GRPOTrainer, from 0 to 1, that favours answers without marks.

    `markers` is a marker's name, a markers file, what `read_markers` gave, or a list of those.
    An answer of fewer than `min_words` words earns less, and one that says nothing earns 0.
    """
    given = [markers] if isinstance(markers, str | Path | Mapping) else list(markers or ())
    files = [Path(str(one)) for one in given if _is_a_file(one)]
    own, names = read_markers(*files), []
    for one in given:
        if isinstance(one, Mapping) and all(isinstance(m, Marker) for m in one.values()):
            own |= {marker.name: marker for marker in one.values()}
        elif not isinstance(one, str | Path):
            raise InputError(
                "habit_reward takes the names of markers, markers files, or what read_markers() "
                f"gave, and not {one!r:.60}."
            )
        elif not _is_a_file(one):
            names.append(str(one))
    chosen = [find_marker(name, with_built_in(own)) for name in dict.fromkeys([*names, *own])]
    if not chosen:
        raise InputError('habit_reward needs at least one marker, such as "em_dash".')
    return HabitReward(chosen, min_words)


def _is_a_file(given: object) -> bool:
    is_named_so = isinstance(given, str) and given.lower().endswith((".yaml", ".yml", ".json"))
    return is_named_so or isinstance(given, Path)


@dataclass
class _Check:
    """What one run of the suite found."""

    logs: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    without_evidence: list[str] = field(default_factory=list)
    responses: int = 0


class HabitCallback(TrainerCallback):
    """Runs a suite on the model in training, and logs its figures under `habits/`.

    It checks before the first step, after every `every` steps, and at the end. Each check asks the
    same prompts with the same seeds. With `stop_on_failure`, a failing test ends the training.
    `quick` and `batch_size` are as for `run_suite`. `tokenizer` is for a trainer that has none.
    """

    def __init__(
        self,
        suite: str | Path,
        every: int = 500,
        *,
        stop_on_failure: bool = False,
        quick: bool = False,
        batch_size: int | None = None,
        tokenizer: Any = None,
    ) -> None:
        for name, value in (
            ("every", every),
            ("batch_size", 1 if batch_size is None else batch_size),
        ):
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise InputError(f"`{name}` must be a whole number above 0, not {value!r}.")
        self._cases = _cases_by_key(Path(suite), quick)
        self._every = every
        self._stop_on_failure = stop_on_failure
        self._batch_size = batch_size
        self._tokenizer = tokenizer
        self._trainer: Any = None
        self._backend: Backend | None = None
        self._checked_at: int | None = None
        self._began = self._seconds = 0.0
        self.failures: list[str] = []
        """A sentence for each test that failed the latest check."""
        self.stopped_at: int | None = None
        """The step at which this callback stopped the training, if it did."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _require_whole_model(_calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer = _calling_trainer()
        _require_whole_model(self._trainer)
        self._began, self._seconds = time.perf_counter(), 0.0
        self.failures, self.stopped_at = [], None
        # A resumed run has its earlier checks in its history, and goes on with the same curve.
        key = f"{next(iter(self._cases))}/passed"
        steps = (entry["step"] for entry in state.log_history if key in entry)
        self._checked_at = max(steps, default=None)
        self._on_main_process(self._open_backend)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # In `on_train_begin`, the loggers that come after this callback are not yet set up.
        if self._checked_at is not None:
            return
        check = self._check(state, control)
        self._say(
            f"A check generates {check.responses:,} responses, and took {self._seconds:.1f} s."
        )
        if self._stop_on_failure and self.failures:
            self._say(
                "The suite fails before training. The run will stop if it still fails at the next "
                "check.",
                *self.failures,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_last = state.global_step >= state.max_steps
        if state.global_step % self._every and not is_last:
            return
        self._check(state, control)
        if self._stop_on_failure and self.failures and not is_last:
            control.should_training_stop, self.stopped_at = True, state.global_step
            self._say(f"Stopping at step {self.stopped_at:,}, as the suite fails.", *self.failures)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        # The trainer's summary ends even a run that stopped early. By `on_train_end`, the loggers
        # have closed, and the best checkpoint may have replaced the model.
        is_summary = self._trainer and "train_runtime" in (logs or ())
        if is_summary and self._checked_at != state.global_step:
            summary = state.log_history.pop()
            self._check(state, control)
            state.log_history.append(summary)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.failures and self.stopped_at is None:
            self._say("The suite fails at the last step.", *self.failures)
        share = self._seconds / (time.perf_counter() - self._began)
        self._say(f"The checks took {self._seconds:,.1f} s, which is {share:.0%} of the run.")
        self._trainer = self._backend = None

    def _open_backend(self) -> None:
        tokenizer = self._find_tokenizer()
        self._backend = loaded_backend(self._trainer.model, tokenizer, batch_size=self._batch_size)

    def _find_tokenizer(self) -> Any:
        trainer = self._trainer
        collators = getattr(trainer.data_collator, "tokenizer", None)
        for given in (self._tokenizer, trainer.processing_class, collators):
            if given is not None:
                return getattr(given, "tokenizer", given)  # A processor holds its tokenizer.
        name = getattr(trainer.model, "name_or_path", "")
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
            check_round_trip(tokenizer, name)
        except Exception as error:  # missing files surface as almost any type
            raise InputError(
                "HabitCallback needs the model's tokenizer. Pass it as "
                "Trainer(processing_class=tokenizer), or as HabitCallback(tokenizer=tokenizer)."
            ) from error
        self._say(f"The trainer has no tokenizer, so the checks use the one saved with {name}.")
        return tokenizer

    def _check(self, state: Any, control: Any) -> _Check:
        started = time.perf_counter()
        check = self._on_main_process(self._run_suite)
        self._seconds += time.perf_counter() - started
        self._checked_at, self.failures = state.global_step, check.failures
        if check.without_evidence:
            self._say(f"Step {state.global_step:,} gives no figure for:", *check.without_evidence)

        # `Trainer.log` would also flush the metrics that TRL is averaging, and cancel the
        # trainer's own log of this step.
        logs, trainer = check.logs | {"epoch": state.epoch or 0}, self._trainer
        state.log_history.append(logs | {"step": state.global_step})
        should_log = control.should_log
        trainer.callback_handler.on_log(trainer.args, state, control, logs)
        control.should_log = should_log
        return check

    def _run_suite(self) -> _Check:
        assert self._backend
        check = _Check()
        with closing(Runner(self._backend, list(self._cases.values()))) as runner:
            for key, case in self._cases.items():
                figures, failure, lack = self._judge(runner, case)
                figures |= {"passed": int(not failure), "no_evidence": int(lack)}
                check.logs |= {f"{key}/{name}": value for name, value in figures.items()}
                suite_passed = f"habits/{_suite_name(case)}/passed"
                check.logs[suite_passed] = min(check.logs.get(suite_passed, 1), int(not failure))
                sentences = [f"{case.suite}::{case.name}: {failure}"] if failure else []
                check.failures += sentences
                check.without_evidence += sentences if lack else []
            check.responses = runner.take_findings().generated
        return check

    def _judge(self, runner: Runner, case: Case) -> tuple[dict[str, float], str, bool]:
        """A test's figures, why it failed if it did, and whether that was for lack of evidence."""
        try:
            result = runner.run(case)
        except EmdashError as error:
            # A mistake in the set-up shows at the first check. After it, an error such as NaN
            # logits is a finding about one checkpoint, and must not cost the user the run.
            has_answered = type(error) is BackendError and runner.take_findings().generated
            if self._checked_at is None and not has_answered:
                raise
            return {}, f"No evidence: {error}", True
        figures: dict[str, float] = {"excluded": sum(group.unanswered for group in result.groups)}
        if lack := result.no_evidence or _unseen_endings(case, result):
            return figures, f"No evidence: {lack}.", True
        figures = _measures(result) | figures
        if result.passed:
            return figures, "", False
        broken = [check_sentence(result, check) for check in result.checks if not check.holds]
        return figures, f"{'; '.join(broken)}." if broken else " ".join(result.notes), False

    def _on_main_process(self, work: Callable[[], _T]) -> _T:
        """The other processes wait for its result or its error, so that all go on or none does."""
        outcome: list[Any] = [None, None]
        if self._trainer.is_world_process_zero():
            try:
                outcome[0] = work()
            except Exception as error:
                broadcast_object_list([None, str(error)])
                raise
        result: _T
        result, problem = broadcast_object_list(outcome)
        if problem is not None:
            raise EmdashError(f"HabitCallback failed in the main process: {problem}")
        return result

    def _say(self, line: str, *details: str) -> None:
        if self._trainer.is_world_process_zero():
            lines = map(printable, [f"HabitCallback: {line}", *details])
            tqdm.write("\n  ".join(lines), file=sys.stderr)


def _cases_by_key(suite: Path, quick: bool) -> dict[str, Case]:
    """The suite's cases, by the key under which each is logged."""
    cases: dict[str, Case] = {}
    for case in (case for file in suite_files(suite) for case in load_suite(file)):
        key = f"habits/{_suite_name(case)}/{_slug(case.test.name)}/{_slug(case.decoding_name)}"
        if key in cases:
            raise InputError(f"{case.suite}: two tests would both be logged as {key}. Rename one.")
        # The gate samples until a verdict is settled, which would make each check's cost and
        # precision depend on what it found.
        samples = case.decoding.rounds[0]
        one_round = case.decoding.model_copy(update={"samples": samples, "max_samples": samples})
        cases[key] = case.quick() if quick else replace(case, decoding=one_round)
    return cases


def _suite_name(case: Case) -> str:
    return _slug(case.suite.rsplit(".suite.", 1)[0])


def _slug(name: str) -> str:
    """MLflow refuses most punctuation in a key."""
    return re.sub(r"[^\w-]+", "_", name).strip("_") or "_"


def _measures(result: Result) -> dict[str, float]:
    """What the test bounds, and the two figures that would show the habit to be hiding."""
    figures = {
        _slug(f"{result.marker} {check.measure}"): float(check.estimate)
        for check in result.checks
        if math.isfinite(check.estimate) and not check.waived
    }
    if size := sum(group.size for group in result.groups):
        figures[f"{result.per}_per_answer"] = size / result.answers
        if substitutes := [n for group in result.groups for n in group.substitutes.values()]:
            figures["substitutes_rate"] = 1000 * sum(substitutes) / size
    return figures


def _unseen_endings(case: Case, result: Result) -> str | None:
    """The gate leaves such a test unsettled, but a curve would show it as a plain zero."""
    cut = sum(group.truncated for group in result.groups)
    asked = result.samples * sum(group.prompts for group in result.groups)
    if case.marker.at_ending and not result.has_marks and cut > case.test.max_unanswered * asked:
        return f"{cut} of {asked} answers were cut before their ending; raise max_tokens"
    return None


def _calling_trainer() -> Any:
    """A callback is handed neither its trainer nor the trainer's loggers, so this looks for it."""
    from transformers import Trainer  # This is slow, and a reward does not need it.

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise InputError(
        "HabitCallback works inside a transformers Trainer. In your own loop, call run_suite."
    )


def _require_whole_model(trainer: Any) -> None:
    """One process generates alone, and would wait for ever for the others' parts of the model."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    weights = list(trainer.model.parameters())
    ways = {
        "FSDP": trainer.is_fsdp_enabled
        or trainer.is_fsdp_xla_enabled
        or any(
            type(module).__name__ == "FullyShardedDataParallel"
            for module in trainer.model.modules()
        ),
        "DeepSpeed ZeRO-3": (deepspeed and deepspeed.zero_stage == 3)
        or any(hasattr(weight, "ds_id") for weight in weights),
        "tensor or sequence parallelism": trainer.get_tp_size() > 1
        or (parallelism and parallelism.non_data_parallel_size > 1),
        "distributed tensors": any(hasattr(weight, "device_mesh") for weight in weights),
    }
    if way := next((name for name, is_used in ways.items() if is_used), None):
        raise InputError(
            f"HabitCallback needs the whole model in one process, and this run shards it with "
            f"{way}. Train with DDP, or test each saved checkpoint with run_suite."
        )
