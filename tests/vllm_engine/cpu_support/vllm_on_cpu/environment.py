"""Imported by every Python of the environment, so that it works with or without activation."""

import os

for name, value in {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The interpreter is slow, the more so on a busy machine.
    "VLLM_ENGINE_READY_TIMEOUT_S": "1800",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1800",
    # Otherwise vLLM posts usage statistics, and probes a public address to learn its own.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}.items():
    os.environ.setdefault(name, value)
