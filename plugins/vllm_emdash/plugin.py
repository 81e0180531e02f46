"""The entry point, which every vLLM in the environment runs. It only registers a load format."""

from emdash_guard.backends.vllm.launch import LOAD_FORMAT, vllm_problem


def register() -> None:
    # With an unsupported vLLM the format stays unknown, so an engine that asks for it won't start.
    if vllm_problem() is None:
        from vllm.model_executor.model_loader import register_model_loader

        from vllm_emdash.loader import SteeringLoader

        register_model_loader(LOAD_FORMAT)(SteeringLoader)
