"""The entry point, which every vLLM in the environment runs. It only names a load format."""

from emdash_guard.backends.vllm.launch import LOAD_FORMAT, vllm_problem


def register() -> None:
    # On another release the format stays unknown, so an engine that asks for it does not start.
    if vllm_problem() is None:
        from vllm.model_executor.model_loader import register_model_loader

        from vllm_emdash.loader import SteeringLoader

        register_model_loader(LOAD_FORMAT)(SteeringLoader)
