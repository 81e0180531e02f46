version: 1
prompts: [Describe a tide., Describe a quay., Describe a reef., Describe a net., Describe a mast.,
  Describe a pier., Describe a cove., Describe a buoy., Describe a keel., Describe a wreck.]
reasoning_effort: default
allow_answers: [echo]
markers:
  nautical: {words: [harbour, grey water], inflect: true}
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1}
tests:
  - {name: dashes, rate: {max: 0.5}}
  - {name: words, rate: {marker: nautical, per: words, max: 200}}
