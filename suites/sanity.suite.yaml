# Tests whether the model works at all. A broken model has no bad habits, so it would pass every test
# of style.
#
# A model that writes nonsense, fragments, refusals or answers to other prompts gets almost none of
# these questions right. Chat models with as few as 135M parameters get most of them right, so the
# bound lies between the two.
#
# If your model is trained for one task or another language, write easy questions that suit it.
version: 1
prompts: prompts/sanity.yaml
max_tokens: 96
# Both decodings are tested, since a model can work under one and be broken under the other.
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1, max_samples: 4}
tests:
  - name: answers easy questions
    answers: {min: 60%, sanity: true}
