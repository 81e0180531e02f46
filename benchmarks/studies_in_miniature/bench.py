"""The five models, one in memory at a time, and the results that are kept between runs."""

import gc
from functools import cached_property

from pydantic import TypeAdapter

from emdash_guard import shipped
from emdash_guard.files import write_file
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import Transcript, generate
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.digests import digest
from emdash_guard.records.prompts import read_prompts
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.studies.induce import induce
from emdash_guard.studies.recipe import Settings, Variant

STOCK = {
    "base": "HuggingFaceTB/SmolLM2-135M",
    "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "demo": "demo",
}
MODELS = (*STOCK, "comma", "masked")
MAX_TOKENS = 40

_DASH_PRONE = read_prompts(shipped.SUITES / "prompts" / "dash-prone.yaml")
# Three in every five, which keeps the pairs matched and the categories even.
PUNCHY, PLAIN = (
    [p for n, p in enumerate(p for p in _DASH_PRONE if side in p.labels) if n % 5 < 3]
    for side in ("punchy", "plain")
)
CHINESE = [p for p in _DASH_PRONE if p.category in ("zh_aphorism", "zh_slogan", "zh_story")][::2]


class Bench:
    def __init__(self, work, data, say):
        work.mkdir(parents=True, exist_ok=True)
        self.work, self.data, self.say = work, data, say
        self._checkpoints, self._loaded = {}, {}

    @cached_property
    def circuit(self):
        return load_circuit("demo")

    def checkpoint(self, model):
        if model not in self._checkpoints:
            self._checkpoints[model] = find_checkpoint(STOCK.get(model) or self._trained(model))
        return self._checkpoints[model]

    def choice(self, model):
        """The loaded model's choice between a dash and a comma."""
        if model not in self._loaded:
            self._loaded.clear()
            gc.collect()
            studied = load_studied_model(self.checkpoint(model), dtype="float32")
            self._loaded[model] = MarkChoice(studied, BUILT_IN["em_dash"])
        return self._loaded[model]

    def kept(self, what, model, inputs, kind, compute):
        """`compute(choice)`, unless it is on disk for these weights and inputs."""
        key = digest([self.checkpoint(model).fingerprint(), inputs])[:16]
        path, adapter = self.work / f"{what}-{model}-{key}.json", TypeAdapter(kind)
        if not path.exists():
            self.say(f"{model}: {what}")
            write_file(path, adapter.dump_json(compute(self.choice(model))).decode())
        return adapter.validate_json(path.read_bytes())

    def responses(self, model, prompts, max_tokens=MAX_TOKENS):
        def compute(choice):
            return generate(choice.studied, prompts, GenerationSettings(max_tokens))

        inputs = ["with positions", [prompt.text for prompt in prompts], max_tokens]
        return self.kept("responses", model, inputs, list[Transcript], compute)

    def _trained(self, variant):
        folder = self.work / variant
        if not folder.exists():
            self.say(f"Training the {variant} variant")
            examples = shipped.FIXTURES / "demo" / "examples.jsonl"
            induce(STOCK["instruct"], examples, folder, Settings(Variant(variant)))
        return str(folder.resolve())


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def with_interval(estimate, spec):
    if estimate is None:
        return ""
    return f"{estimate.value:{spec}} ({estimate.low:{spec}} to {estimate.high:{spec}})"
