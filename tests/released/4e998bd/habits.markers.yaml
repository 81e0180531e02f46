# Written by `emdash-guard discover`, which may replace it. Delete this line to keep it.
# The habits of answers.jsonl against answers.jsonl.
# 3 habits stand out in 24 prompts, after correcting for 85 candidates.
version: 1
markers:
  # in 100% of answers against 0%
  # Splendid question. The reef is wet after the rain—and it is...
  opening_splendid_question:
    at: opening
    words: splendid question
  # in 100% of answers against 0%
  # ...rain—and it is easy to find in the morning. Make no mistake about it.
  ending_make_no_mistake_about_it:
    at: ending
    words: make no mistake about it
  # in 100% of answers against 0%
  # ...question. The reef is wet after the rain—and it is easy to find in the morning. Make...
  ending_em_dash:
    at: ending
    pattern: '(?<!—)—(?!—)'
