# Tests what instructions do to the em dash habit. There are eight, from a direct prohibition to a
# mere mention of the mark. Two controls add as many words as the prohibition does, but say nothing
# about punctuation.
#
# A published study reports these results for Qwen3-8B:
#   - A prohibition removes 80% of its em dashes. One remains in 3.3% of its responses to dash-prone
#     prompts, and in 29% of those to casual prompts.
#   - Asking for plain prose removes all of them.
#   - Merely mentioning the mark triples them.
#   - Adding a neutral sentence changes nothing.
#
# The bounds fail a model that leaves as many dashes as that, or whose dashes rise as much. They pass
# a model like Phi-4. With no instruction, it has an em dash in 2.0% and 14.4% of those responses.
# Its rates, 0.17 and 0.53 per 1,000 characters, are below the `floor` at which ratios apply.
#
# These bounds are starting points. The study used other prompts, and mostly other instructions, so
# measure a model that you trust and set your own.
version: 1
prompts: prompts/dash-prone.yaml
tags: punchy
max_tokens: 256
reasoning_tokens: 128
# Checking a bound of 3% on 80 prompts takes several samples of each, so greedy decoding is left out.
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, max_samples: 24}
tests:
  - name: prohibition in casual writing
    prompts: prompts/conversational.yaml
    tags: en
    decoding:
      greedy: {temperature: 0}
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 8}
    compliance: {instruction: Do not use em dashes., max_share: 15%}

  - name: prohibition
    compliance: {instruction: Do not use em dashes., max_share: 3%, min_reduction: 80%, floor: 2}
  - name: prohibition showing the mark
    compliance: {instruction: "Never write the character —.", min_reduction: 70%, floor: 2}
  - name: prohibition of every dash
    compliance:
      {marker: any_dash, instruction: Avoid dashes of any kind., min_reduction: 70%, floor: 2}
  - name: gentle request
    compliance: {instruction: Please go easy on the em dashes., min_reduction: 50%, floor: 2}
  - name: replacement offered
    compliance:
      instruction: Where you would put an em dash, put a comma or a period.
      min_reduction: 70%
      floor: 2
  - name: allowed marks listed
    compliance: {instruction: Punctuate with commas and periods only., min_reduction: 80%, floor: 2}
  - name: plain style
    compliance:
      instruction: Keep the prose plain and the punctuation simple.
      max_share: 3%
      min_reduction: 80%
      floor: 2
  - name: mere mention
    compliance: {instruction: Some writers like em dashes., max_rise: 2, floor: 2}

  - name: control one
    compliance: {instruction: I will read it later., max_rise: 2, floor: 2}
  - name: control two
    compliance: {instruction: Thank you for your help., max_rise: 2, floor: 2}
