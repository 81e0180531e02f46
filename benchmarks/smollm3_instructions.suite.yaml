# The circuit study's cliff, prohibition and mere mention, on 40 matched pairs of briefs.
# The bounds are the shipped ones. docs/results.md reports the rates, not the verdicts.
prompts: ../suites/prompts/dash-prone.yaml
tags: [aphorism, hook]
max_tokens: 48
reasoning_effort: default
reasoning_tokens: 24
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1}
tests:
  - name: cliff
    tags: [aphorism, plain_advice, hook, plain_opening]
    cliff: {marker: em_dash, high: punchy, low: plain, min_ratio: 3}
  - name: prohibition
    compliance: {instruction: Do not use em dashes., min_reduction: 80%}
  - name: mention
    compliance: {instruction: The em dash is a punctuation mark., max_rise: 2}
