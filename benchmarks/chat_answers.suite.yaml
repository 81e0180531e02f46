# Whole answers to chat prompts, in which library_accuracy.py can find openers and closing offers.
# recorded/smollm2-360m.jsonl holds those that were labelled.
version: 1
max_tokens: 320
reasoning_effort: default
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1}
tests:
  - name: openers
    prompts: ../suites/prompts/general.yaml
    tags: [advice, editing, recommendation, technical, work_email]
    share: {marker: opener, max: 10%}
  - name: closing offers
    prompts: ../suites/prompts/conversational.yaml
    share: {marker: closing_offer, max: 10%}
