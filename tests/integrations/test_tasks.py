"""The real lm-eval, on local tasks and a tiny model."""

import json
import sys

import pytest
import torch

from emdash_guard.errors import InputError
from emdash_guard.harm.ability import compare
from emdash_guard.harm.tasks import Tasks
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.steering import Steering
from tests.support.gate_runs import write_rows
from tests.support.tiny_models import tiny_model, tiny_tokenizer

WORDS = ["sun", "fog", "map", "tide", "oak", "rim", "a longer one"]
ROWS = [
    {"question": f"Go {n}", "choices": (WORDS * 2)[n % 7 : n % 7 + 4], "label": n % 4}
    for n in range(40)
]
CHOICE = """
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: label
num_fewshot: 2
"""
WRITTEN = """
output_type: generate_until
doc_to_target: "{{choices[label]}}"
generation_kwargs: {until: ["\\n"], max_gen_toks: 4, do_sample: false}
"""
EDIT = Steering.of(Edit({Neuron(1, n): 50.0 for n in range(8)}))


def metric(name, aggregation="mean"):
    return f"metric_list: [{{metric: {name}, aggregation: {aggregation}, higher_is_better: true}}]"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        "data_files": {"test": str(write_rows(folder / "rows.jsonl", ROWS))},
        "cache_dir": str(folder),
    }


@pytest.fixture
def task(tmp_path, data):
    def write(name, body, text='"{{question}}:"', source=data):
        head = f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(source)}\n"
        path = tmp_path / f"{name}.yaml"
        path.write_text(f"{head}test_split: test\ndoc_to_text: {text}\n{body}\n")
        return str(path)

    return write


@pytest.fixture(scope="module")
def studied():
    return StudiedModel(LoadedModel(tiny_model("llama"), tiny_tokenizer(), ""))


def test_an_edit_is_in_force_and_only_while_it_is_asked_for(task, studied, tmp_path, capfd):
    task("picks", CHOICE + metric("acc_norm"))
    tasks = Tasks(["picks", task("writes", WRITTEN + metric("exact_match"))], tmp_path, 30, False)
    before, after, again = (tasks.answer(studied, each) for each in (Steering(), EDIT, Steering()))
    assert before == again  # so the few-shot examples were the same
    assert [a.answer for a in before["writes"]] != [a.answer for a in after["writes"]]
    [result] = compare("picks", before["picks"], after["picks"])
    assert (result.questions, result.lost + result.gained > 0) == (30, True)
    assert result.status != "pass"
    for item, row in zip(before["picks"], ROWS, strict=False):
        assert (item.prompt, item.chance) == (row["question"] + ":", 0.25)
        assert item.right == (item.answer == row["choices"][row["label"]])
    assert capfd.readouterr().out == ""


def test_the_score_is_lm_evals_own(task, studied, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    ours = Tasks([task("picks", CHOICE + metric("acc"))]).answer(studied)["picks"]
    theirs = simple_evaluate(
        HFLM(tiny_model("llama"), tokenizer=tiny_tokenizer()),
        tasks=["picks"],
        task_manager=TaskManager(include_path=tmp_path, include_defaults=False),
        bootstrap_iters=0,
    )
    assert [item.right for item in ours] == [row["acc"] for row in theirs["samples"]["picks"]]


def test_a_group_is_one_set_with_its_tasks_as_categories(task, studied, tmp_path):
    task("one", CHOICE), task("two", CHOICE)
    (tmp_path / "group.yaml").write_text("group: both\ntask: [one, two]")
    graded = Tasks([str(tmp_path / "group.yaml")], limit=5).answer(studied)["both"]
    found = [(a.name, a.part_of, a.questions) for a in compare("both", graded, graded)]
    assert found == [("both", None, 10), ("one", "both", 5), ("two", "both", 5)]


def test_an_edited_output_head_is_not_tied_to_the_embeddings_again(task):
    model = tiny_model("llama", tie_word_embeddings=True)
    head = model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    Tasks([task("picks", CHOICE)], limit=1).answer(
        StudiedModel(LoadedModel(model, tiny_tokenizer(), ""))
    )
    assert model.lm_head.weight is head
    assert "tie_weights" not in vars(model)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (WRITTEN + metric("bleu", "bleu"), "does not mark each item right or wrong.*bleu"),
        ("output_type: loglikelihood_rolling\ndoc_to_target: question", "right or wrong"),
        (WRITTEN + "unsafe_code: true", "runs code that the model writes.*--trust-remote-code"),
        (WRITTEN + metric("rouge"), "would download the metric rouge"),
        (WRITTEN + "description: [", "cannot run the task"),
    ],
)
def test_a_task_that_cannot_be_used_is_refused_before_any_model_loads(task, body, problem):
    with pytest.raises(InputError, match=problem):
        Tasks([task("it", body)])


def test_a_tasks_own_code_runs_only_when_trusted(task, studied, tmp_path):
    (tmp_path / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "def score(doc, results): return {'overlap': 0.5}"
    )
    path = task("it", f"{WRITTEN}process_results: !function own.score\n{metric('overlap')}")
    with pytest.raises(InputError, match=r"code of its own \(own.score\)"):
        Tasks([path])
    with pytest.raises(InputError, match=r"template of the task .* runs code"):
        Tasks([task("other", WRITTEN, text='"{{question.__class__}}"')])
    assert not (tmp_path / "ran").exists()
    trusted = Tasks([path], limit=2, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    with pytest.raises(InputError, match=r"right or wrong.*overlap"):
        trusted.answer(studied)


def test_a_built_in_task_may_run_its_own_code_and_a_wrong_name_is_explained(tmp_path):
    row = {"ctx_a": "He sat.", "ctx_b": "then", "activity_label": "Rest", "label": "1"}
    rows = str(write_rows(tmp_path / "rows.jsonl", [{**row, "endings": ["ate", "slept"]}]))
    source = {"data_files": {"train": rows, "validation": rows}, "cache_dir": str(tmp_path)}
    member = {"task": "hellaswag", "dataset_path": "json", "dataset_kwargs": source}
    (tmp_path / "group.yaml").write_text(json.dumps({"group": "local", "task": [member]}))
    with pytest.raises(InputError, match=r"no task 'arc_eazy'. Did you mean 'arc_easy'"):
        Tasks(["local", "arc_eazy"], tmp_path)


def test_it_says_how_to_install_lm_eval(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match=r"pip install 'emdash-guard\[tasks\]'"):
        Tasks(["arc_easy"])


def test_the_guard_is_refused_since_it_would_not_act(task, studied):
    with pytest.raises(InputError, match="guard"):
        Tasks([task("picks", CHOICE)]).answer(studied, Steering(guard="ban"))
