# Whether the model works at all. A broken model has no bad habits, so it passes every test of style.
#
# Word salad, fragments, refusals and answers to other prompts get almost none of these questions
# right. Chat models as small as 135M parameters get most of them, so the bound lies between the two.
# If your model is trained for one task or another language, write easy questions of its own kind.
version: 1
prompts: prompts/sanity.yaml
max_tokens: 96
# A model can be sound under one decoding and broken under the other.
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1, max_samples: 4}
tests:
  - name: answers easy questions
    answers: {min: 60%, sanity: true}
