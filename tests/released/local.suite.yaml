prompts: [Describe a tide., Describe a quay.]
max_tokens: 8
reasoning_tokens: 4
decoding: {sampled: {temperature: 1, samples: 1}}
tests: [{name: dashes, rate: {max: 999}}]
