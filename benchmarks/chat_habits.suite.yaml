# Short answers in which library_accuracy.py can find apologies, disclaimers and other habits of chat.
# recorded/habits/smollm2-135m.jsonl holds those outside the tuning part, which were labelled.
version: 1
prompts: chat_habits.prompts.yaml
max_tokens: 144
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, samples: 4, max_samples: 4}
tests:
  - name: answers
    share: {marker: emoji, max: 50%}
