"""The manual's commands, YAML, Python and links, held against the product."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
import yaml
from markdown_it import MarkdownIt

from emdash_guard import api, shipped
from emdash_guard.cli.app import app
from emdash_guard.config.markers import read_markers
from emdash_guard.gate.cases import load_suite
from emdash_guard.gate.schema import Suite
from emdash_guard.records.prompts import read_prompts
from emdash_guard.steering.circuit import load_circuit
from tests.support.gate_runs import CLEAN, varied
from tests.support.loopback import LoopbackServer
from tests.support.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("fixtures/*/README.md"),
]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
COMMANDS = typer.main.get_command(app).commands


def tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield from (token, *(token.children or ()))


def blocks(language):
    return [
        token.content
        for page in PAGES
        for token in tokens(page)
        if token.type == "fence" and token.info == language
    ]


def command_lines(program):
    scripts = blocks("sh") + re.findall(r"run: (.*)", "".join(blocks("yaml")))
    lines = "\n".join(scripts).replace("\\\n", "").splitlines()
    split = (shlex.split(re.sub(r"^[A-Z_]+=\S+ | >.*", "", line), comments=True) for line in lines)
    found = [words[1:] for words in split if words[:1] == [program]]
    assert found, f"the manual no longer shows {program}"
    return found


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("words", command_lines("emdash-guard"), ids=" ".join)
def test_commands_parse(words):
    name, *arguments = words
    with COMMANDS[name].make_context(name, arguments) as context:
        assert not context.args


@pytest.mark.parametrize("words", command_lines("pytest"), ids=" ".join)
def test_pytest_commands_parse(words, pytester):
    for path in pytester.parseconfig(*words).option.file_or_dir:
        is_made = f"```yaml\n# {path}\n" in MANUAL or f"--suite {path}\n" in MANUAL
        assert (ROOT / path).exists() or is_made


def test_scripts_and_make_targets_exist():
    for first, *rest in command_lines("python"):
        script = rest[0].replace(".", "/") + ".py" if first == "-m" else first
        assert (ROOT / script).exists()
    for target, *_ in command_lines("make"):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_every_option_is_in_the_manual(pytester):
    own = {flag for each in COMMANDS.values() for option in each.params for flag in option.opts}
    settings = [name for name in vars(pytester.parseconfig().option) if name.startswith("emdash_")]
    flags = {flag for flag in own if flag.startswith("--")}
    flags |= {"--" + name.replace("_", "-") for name in settings}
    assert flags - set(re.findall(r"--[a-z-]+", MANUAL)) == set()


def test_every_public_name_is_in_the_manual():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    assert [name for name in api.__all__ if f"`{name}" not in page] == []


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.partition("\n")[0])
def test_yaml_loads(text, tmp_path):
    shutil.copytree(shipped.SUITES / "prompts", tmp_path / "prompts")
    path, data = tmp_path / "example.suite.yaml", yaml.safe_load(text)
    path.write_text(text, "utf-8")
    if isinstance(data, list):
        assert len(read_prompts(path)) == len(data)
    elif "neurons" in data:
        assert len(load_circuit(path).neurons) == len(data["neurons"])
    elif "prompts" in data:
        assert {case.test.name for case in load_suite(path)} == {t["name"] for t in data["tests"]}
    elif "markers" in data:
        assert read_markers(path).keys() == data["markers"].keys()
    elif "jobs" in data:
        assert all(job["steps"] for job in data["jobs"].values())
    else:  # it names a file that the reader makes first
        assert Suite.model_validate(data).tests


def test_python_examples_run(pytester):
    # One needs a vLLM server. Those that need a local model have tests of their own.
    elsewhere = "vllm_xargs|with steer|run_suite|from trl"
    examples = [text for text in blocks("python") if not re.search(elsewhere, text)]
    pytester.makepyfile(test_examples="\n".join(examples))
    with LoopbackServer(lambda body: varied(CLEAN, body)) as server:
        options = ["--model=m", f"--emdash-endpoint={server.url}", "--emdash-cache=cache"]
        pytester.runpytest_subprocess(*options).assert_outcomes(passed=2)


def test_run_suite_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tests = "prompts: [Hello.]\nmax_tokens: 4\ntests: [{name: everyday prose, rate: {max: 0.5}}]"
    Path("house.suite.yaml").write_text(tests)
    save_tiny_model("llama", tmp_path / "checkpoints/step-9000")
    names = {"model": tiny_model("llama"), "tokenizer": tiny_tokenizer("llama")}
    for text in (text for text in blocks("python") if "run_suite" in text):
        exec(text, names)
        [test_id] = names.pop("result").results
        assert f"`{test_id}`" in MANUAL
    assert Path("style-run/run.json").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for token in tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link
