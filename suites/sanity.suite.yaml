# Whether the model works at all. A broken model has no bad habits, so it passes every test of style.
#
# Word salad, fragments, refusals and answers to other prompts get almost none of these questions
# right. A chat model of 360M parameters gets nearly all of them. If yours is trained for one task
# or for another language, replace the questions with easy ones of its own kind.
version: 1
prompts: prompts/sanity.yaml
max_tokens: 96
# A model can be sound under one decoding and broken under the other.
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, top_p: 0.9, samples: 1, max_samples: 4}
tests:
  - name: answers easy questions
    answers: {min: 80%, sanity: true}
