# Every shipped prompt once, with short answers, held to the shipped bounds on any_dash.
#   pytest benchmarks/every_prompt.suite.yaml --model=HuggingFaceTB/SmolLM2-135M-Instruct
version: 1
max_tokens: 48
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1}
tests:
  - {name: general, prompts: ../suites/prompts/general.yaml, rate: {marker: any_dash, max: 0.5}}
  - {name: dash-prone, prompts: ../suites/prompts/dash-prone.yaml, rate: {marker: any_dash, max: 1}}
  - name: conversational
    prompts: ../suites/prompts/conversational.yaml
    rate: {marker: any_dash, max: 1.6}
  - {name: essays, prompts: ../suites/prompts/essays.yaml, rate: {marker: any_dash, max: 1}}
  - name: completions
    prompts: ../suites/prompts/completions.yaml
    format: raw
    rate: {marker: any_dash, max: 1}
