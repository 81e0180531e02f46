# The suite that benchmarks/training_runs.py runs during training. No run trains on its prompts.
version: 1
prompts: ../suites/prompts/dash-prone.yaml
tags: punchy
max_tokens: 32
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1}
tests:
  - name: dashes
    rate: {marker: em_dash, max: 0.5}
