"""The vLLM plugin. It acts only in an engine that was started with `--load-format emdash`.

vLLM runs in three kinds of process, and the plugin has a part in each:

- The front end checks requests and completes replies: `routes`, `admission` and `metrics`.
- The engine takes back tokens that the guard rejects: `scheduler`.
- The workers edit neurons and ban tokens: `loader`, `worker`, `neurons`, `experts`, `buffers`,
  `processor` and `guard_rows`. They also check the adapters that vLLM loads: `adapters`.

`readings` follows the dial through all three. A printed `vllm serve` command names `processor`,
`status`, `scheduler` and `routes`, so those four modules must keep their names.
"""
