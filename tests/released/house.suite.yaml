version: 1
prompts: [Describe a tide., Describe a quay., Describe a reef., Describe a net., Describe a mast.,
  Describe a pier., Describe a cove., Describe a buoy., Describe a keel., Describe a wreck.]
max_tokens: 24
markers:
  stock_words: {words: [shore, grey morning]}
  opener: {pattern: "^The"}
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1}
tests:
  - {name: dashes, rate: {max: 5}}
  - {name: words, rate: {marker: stock_words, per: words, max: 200}}
  - {name: openers, share: {marker: opener, max: 50%}, reasoning_effort: low}
