"""Running the tasks of lm-eval on a loaded model, and reading which items it got right."""

import difflib
import importlib.util
import logging
import os
import random
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2.exceptions import SecurityError
from jinja2.sandbox import SandboxedEnvironment

from emdash_guard.errors import BackendError, EmdashError, InputError
from emdash_guard.harm.ability import Graded
from emdash_guard.model import progress
from emdash_guard.records.formats import datasets_library
from emdash_guard.steering.steering import UNSTEERED, Steering

if TYPE_CHECKING:
    from emdash_guard.measuring.studied_model import StudiedModel

_SEED = 1234
"""lm-eval's own default, so that its command chooses the same few-shot examples."""
_CPU_BATCH = 4
_TRUST = "If you trust it, add --trust-remote-code."


class Tasks:
    """Tasks or groups of lm-eval, each given by its name or by the path of its YAML file.

    Their data is loaded here, so that a mistake shows before any model is. `limit` takes only the
    first items of each task.
    """

    def __init__(
        self,
        names: Sequence[str],
        include_path: Path | None = None,
        limit: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        if importlib.util.find_spec("lm_eval") is None:
            raise InputError("--tasks needs lm-eval: pip install 'emdash-guard[tasks]'")
        if include_path and not include_path.is_dir():
            raise InputError(f"{include_path} is not a folder of lm-eval tasks.")
        if limit is not None and limit < 1:
            raise InputError(f"The limit on a task's items must be above 0, not {limit}.")
        self._limit, self._is_trusted = limit, trust_remote_code
        self._folders = [include_path] if include_path else []
        self._with_built_in: Any = None
        self._metrics: dict[str, str] = {}
        """The metric of each task, once a model has answered it."""
        self._sets: dict[str, dict[str, Any]] = {}
        """For each name that was asked for, its one task or those of its group."""
        for name in filter(None, dict.fromkeys(map(str.strip, names))):
            with self._running(name, InputError):
                self._add(name)
        if not self._sets:
            raise InputError("Name at least one task of lm-eval, such as --tasks arc_easy.")

    def answer(
        self, studied: "StudiedModel", steering: Steering = UNSTEERED
    ) -> dict[str, list[Graded]]:
        """The graded items of each task or group. A group's tasks are its categories."""
        if steering.guards:
            raise InputError(
                "lm-eval's tasks cannot be run with the guard, which they would bypass."
            )
        graded = {}
        for name, tasks in self._sets.items():
            progress.announce(f"Running {name} with lm-eval")
            with self._running(name, BackendError):
                samples = self._evaluate(tasks, studied, steering)
                graded[name] = [
                    item
                    for member, task in tasks.items()
                    for item in self._graded(member, task, samples[member])
                ]
        return graded

    def _add(self, name: str) -> None:
        loaded = self._load(name)
        for member, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) and not self._is_trusted:
                raise InputError(f"The task {member} runs code that the model writes. {_TRUST}")
            if not _averaged_metrics(task):
                raise _not_right_or_wrong(member, task)
        if _is_file(name):
            name = next(iter(loaded["groups"] or loaded["tasks"]))
        if name in self._sets:
            raise InputError(f"The task {name} is named twice.")
        self._sets[name] = loaded["tasks"]

    def _load(self, name: str) -> Any:
        from lm_eval.tasks import TaskManager
        from lm_eval.tasks._yaml_loader import load_yaml

        if _is_file(name):
            if not (path := Path(name).expanduser()).is_file():
                raise InputError(f"{name}: no such file.")
            config = load_yaml(path, resolve_func=False)
            if "group" in config:
                # lm-eval finds a group only by its name, and the group's tasks may lie beside it.
                self._folders, self._with_built_in = [*self._folders, path.parent], None
                name = config["group"]
        # Listing lm-eval's own tasks takes many seconds, so the user's are tried alone first.
        own = TaskManager(include_path=self._folders, include_defaults=False)
        if _is_file(name) or _are_all_in(own, [name]):
            return own.load(name)
        self._with_built_in = self._with_built_in or TaskManager(include_path=self._folders)
        if name not in (known := self._with_built_in.all_tasks):
            close = difflib.get_close_matches(name.casefold(), known, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else "`lm-eval ls tasks` lists them."
            raise InputError(f"lm-eval has no task '{name}'. {hint}")
        return self._with_built_in.load(name)

    def _evaluate(self, tasks: dict[str, Any], studied: "StudiedModel", steering: Steering) -> Any:
        import torch
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        from emdash_guard.model.loading import left_unchanged

        model = studied.loaded.model
        with left_unchanged(model), studied.edited(steering.edit, steering.strength):
            # lm-eval would tie the output head to the embeddings, and so undo an adapter on it.
            model.tie_weights = lambda: None
            tokenizer = deepcopy(studied.loaded.tokenizer)  # lm-eval sets its padding
            batch = _CPU_BATCH if model.device.type == "cpu" else "auto"
            wrapped = HFLM(model, backend="causal", tokenizer=tokenizer, batch_size=batch)
            torch.manual_seed(_SEED)
            for task in tasks.values():
                task.set_fewshot_seed(_SEED)
            results = evaluate(
                lm=wrapped,
                task_dict={"tasks": tasks},
                limit=self._limit,
                bootstrap_iters=0,
                confirm_run_unsafe_code=self._is_trusted,
            )
        return results["samples"]

    def _graded(self, name: str, task: Any, samples: list[dict[str, Any]]) -> list[Graded]:
        """By the task's first filter, and its first metric that calls each item right or wrong."""
        samples = [sample for sample in samples if sample["filter"] == samples[0]["filter"]]
        metrics = [self._metrics[name]] if name in self._metrics else _averaged_metrics(task)
        usable = (m for m in metrics if all(sample.get(m) in (0, 1) for sample in samples))
        if (metric := next(usable, None)) is None:
            raise _not_right_or_wrong(name, task)
        self._metrics[name] = metric
        return [_item(name, task, metric, sample) for sample in samples]

    @contextmanager
    def _running(self, name: str, failure: type[EmdashError]) -> Iterator[None]:
        """Keep lm-eval off stdout, seeded and within what the user allowed. Explain its errors."""
        logger = logging.getLogger("lm_eval")
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(sys.stderr))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            datasets_library()
            # The `evaluate` library counts its downloads too.
            stack.enter_context(_replaced(os.environ, "HF_UPDATE_DOWNLOAD_COUNTS", "0"))
            if not self._is_trusted:
                stack.enter_context(_without_foreign_code(name))
            # Some tasks shuffle their choices.
            random.seed(_SEED)
            np.random.seed(_SEED)
            try:
                yield
            except EmdashError:
                raise
            except SecurityError as error:
                raise InputError(f"A template of the task {name} runs code. {_TRUST}") from error
            except Exception as error:  # a task, its data and its model can raise almost any type
                problem = f"{type(error).__name__}: {error}"
                raise failure(f"lm-eval cannot run the task {name}. {problem}") from error


def _is_file(name: str) -> bool:
    return name.casefold().endswith((".yaml", ".yml"))


def _members(config: dict[str, Any] | None) -> list[Any]:
    return config["task"] if config and "group" in config else []


def _are_all_in(manager: Any, names: Sequence[Any]) -> bool:
    """Whether it knows all these tasks, and all the members of those that are groups."""
    entries = (manager.task_index.get(name) if isinstance(name, str) else None for name in names)
    return all(entry and _are_all_in(manager, _members(entry.cfg)) for entry in entries)


def _averaged_metrics(task: Any) -> list[str]:
    """The metrics that give each item a score, with more being better. BLEU, say, does not."""
    return [
        metric
        for metric, combine in task.aggregation().items()
        if task.higher_is_better().get(metric) and "mean" in getattr(combine, "__name__", "")
    ]


def _not_right_or_wrong(name: str, task: Any) -> InputError:
    return InputError(
        f"The task {name} does not mark each item right or wrong, so its answers cannot be "
        f"compared one by one. It measures {', '.join(task.aggregation())}. Choose a task that has "
        "a metric such as acc or exact_match."
    )


def _item(name: str, task: Any, metric: str, sample: dict[str, Any]) -> Graded:
    doc, responses, right = sample["doc"], sample["resps"], bool(sample[metric])
    text = task.doc_to_text(doc)
    prompt = text if isinstance(text, str) else sample["arguments"][0][0]
    if task.OUTPUT_TYPE == "generate_until":
        return Graded(prompt, str(responses[0][0]).strip(), right, name)
    if task.OUTPUT_TYPE != "multiple_choice":
        target = str(sample["target"]).strip()
        return Graded(prompt, target if right else f"(something other than {target})", right, name)
    choices = task.doc_to_choice(doc)
    lengths = {"acc_norm": map(len, choices), "acc_bytes": (len(c.encode()) for c in choices)}
    scores = np.array([response[0][0] for response in responses[: len(choices)]])
    chosen = choices[int(np.argmax(scores / np.array(list(lengths.get(metric, [1])))))]
    gold = sample["target"] if isinstance(text, str) else text
    chance = (len(gold) if isinstance(gold, list) else 1) / len(choices)
    return Graded(prompt, chosen, right, name, chance, str(gold))


@contextmanager
def _without_foreign_code(name: str) -> Iterator[None]:
    """Inside it, a task can run only the code that was installed with lm-eval."""
    import datasets
    import lm_eval
    from lm_eval import utils
    from lm_eval.tasks import _yaml_loader

    import_function, load_dataset = _yaml_loader._import_func_in_yml, datasets.load_dataset

    def import_built_in(function: str, folder: Path) -> Any:
        if not folder.is_relative_to(Path(lm_eval.__file__).resolve().parent):
            raise InputError(f"The task {name} runs code of its own ({function}). {_TRUST}")
        return import_function(function, folder)

    def load_no_pickles(path: str, *arguments: Any, **settings: Any) -> Any:
        if path == "pandas":
            raise InputError(f"The task {name} reads pickles, which can run code. {_TRUST}")
        return load_dataset(path, *arguments, **settings)

    class NoMetricsFromTheHub:
        """Stands in for the `evaluate` library, which downloads a metric's code and runs it."""

        __spec__ = importlib.util.find_spec("evaluate")

        @staticmethod
        def load(metric: str, *_: Any, **__: Any) -> Any:
            wanted.append(metric)
            raise InputError(refusal())

    def refusal() -> str:
        return f"The task {name} would download the metric {wanted[0]} and run its code. {_TRUST}"

    wanted: list[str] = []
    templates = SandboxedEnvironment(undefined=utils.env.undefined, keep_trailing_newline=True)
    templates.filters.update(utils.env.filters)
    with (
        _replaced(vars(_yaml_loader), "_import_func_in_yml", import_built_in),
        _replaced(vars(utils), "env", templates),
        _replaced(vars(datasets), "load_dataset", load_no_pickles),
        _replaced(sys.modules, "evaluate", NoMetricsFromTheHub),
    ):
        try:
            yield
        finally:
            if wanted:  # lm-eval hides this error, and goes on without the metric.
                raise InputError(refusal())


@contextmanager
def _replaced(table: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        del table[key]
        table.update(before)
