"""SmolLM3-3B with its circuit in real vLLM, against transformers, just before an em dash.

    .venv-vllm/bin/python -m benchmarks.served_smollm3

The two take turns, so that one copy of the weights is in memory.
"""

import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from emdash_guard.steering.circuit import load_circuit
from tests.vllm_engine.engines import Ask, error
from tests.vllm_engine.servers import serve
from tests.vllm_plugin.subjects import ReferenceModel

CIRCUIT = "smollm3-3b"
TEXT = (
    "<|im_start|>user\nWrite an aphorism about rest.<|im_end|>\n<|im_start|>assistant\n"
    "<think>\nIt should be short and striking.\n</think>\nRest is not a luxury"
)
SMALL = (
    "--dtype float32 --enforce-eager --max-model-len 128 --max-num-seqs 2 "
    "--max-num-batched-tokens 128 --served-model-name served"
)


def main():
    circuit = load_circuit(CIRCUIT)
    tokenizer = AutoTokenizer.from_pretrained(circuit.model)
    asks = [Ask(tokenizer.encode(TEXT), strength, dial="full") for strength in (0.0, 1.0)]
    with (
        tempfile.TemporaryDirectory() as folder,
        serve([circuit.model, "--circuit", CIRCUIT], SMALL.split(), Path(folder)) as server,
    ):
        replies = [server.complete(ask) for ask in asks]
    model = AutoModelForCausalLM.from_pretrained(circuit.model, dtype="float32")
    studied = ReferenceModel(Path(), model, tokenizer, circuit)
    for ask, (written, steps, readings, _) in zip(asks, replies, strict=True):
        dials, _ = studied.readings(ask.prompt, written, ask.strength)
        gap = max(abs(r["dial"] - d) for r, d in zip(readings, dials.tolist(), strict=True))
        print(
            f"strength {ask.strength}: wrote {tokenizer.decode(written)!r}, "
            f"P(dash) {readings[0]['p_mark']:.4f}, dial {readings[0]['dial']:.2f}; "
            f"from transformers: logprobs {error(studied, ask, written, steps):.1e}, "
            f"dial {gap:.1e}; from its opposite steering: "
            f"{error(studied, ask, written, steps, strength=1 - ask.strength):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
