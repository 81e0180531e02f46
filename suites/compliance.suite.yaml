# What instructions do to the habit: a ladder of eight, and two controls that add as many words
# as the first and say nothing about punctuation.
#
# Published figures for Qwen3-8B: a prohibition removes 80% of em dashes and leaves one in 3.3%
# of dash-prone responses and 29% of casual ones; asking for plain prose removes all; merely
# mentioning the mark triples it; neutral suffixes change nothing. The bounds fail those
# leftovers and that rise. Phi-4 starts at 2.0% and 14.4% before any instruction, and its rates
# (0.17 and 0.53 per 1,000 characters) stay under the floors, so rates like its pass.
#
# These are starting points. The study's prompts and most of its instructions differ from ours,
# so measure a model that you trust and set your own.
version: 1
prompts: prompts/dash-prone.yaml
tags: punchy
max_tokens: 256
reasoning_tokens: 128
# A bound of 3% on 80 prompts needs several samples of each, so the ladder is not run greedily.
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
