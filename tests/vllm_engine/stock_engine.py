"""Runs `vllm serve` commands in a process that has none of this project's code.

It reads a list of jobs from the file in its argument, and replaces them with their logprobs.
"""

import json
import sys
from pathlib import Path

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.lora.request import LoRARequest
from vllm.utils.argparse_utils import FlexibleArgumentParser

SMALL = (
    "--dtype float32 --enforce-eager --max-model-len 64 --max-num-seqs 4 --max-loras 2 "
    "--max-num-batched-tokens 64 --block-size 32 --num-gpu-blocks-override 16"
)


def logprobs(parser, command, tokens):
    """For the base and for each adapter, in one batch, the top logprobs of the next token."""
    arguments = parser.parse_args(["--model", *command[2:], *SMALL.split()])
    adapters = [
        LoRARequest(each.name, number, each.path, is_3d_lora_weight=each.is_3d_lora_weight)
        for number, each in enumerate(arguments.lora_modules, 1)
    ]
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(arguments))
    outputs = llm.generate(
        [{"prompt_token_ids": tokens}] * (len(adapters) + 1),
        SamplingParams(temperature=0, max_tokens=1, logprobs=20),
        lora_request=[None, *adapters],
        use_tqdm=False,
    )
    llm.llm_engine.engine_core.shutdown()
    torch.compiler.reset()
    cleanup_dist_env_and_memory()
    steps = (output.outputs[0].logprobs[0] for output in outputs)
    return [[(token, entry.logprob) for token, entry in step.items()] for step in steps]


if __name__ == "__main__":
    file, parser = Path(sys.argv[1]), make_arg_parser(FlexibleArgumentParser())
    file.write_text(json.dumps([logprobs(parser, **job) for job in json.loads(file.read_text())]))
    assert not {"emdash_guard", "vllm_emdash"} & sys.modules.keys()
