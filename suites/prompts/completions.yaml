# 15 model-written openings, for a model to continue with no chat template. Their topics, 10 in
# English and 5 in Japanese, are those of the study "On LLM Writing Style, Revisited". essays.yaml
# asks for a short essay on each of the same topics, under the same categories.

- {category: artificial_intelligence, tags: [en], prompt: "Over the coming decades, artificial intelligence is likely to"}
- {category: global_economy, tags: [en], prompt: "The past few years have left the world economy"}
- {category: climate_change, tags: [en], prompt: "Among the hardest problems created by a warming climate is"}
- {category: quantum_computing, tags: [en], prompt: "As quantum computers move from theory into the laboratory, they"}
- {category: education, tags: [en], prompt: "Schools and universities today are changing in ways that"}
- {category: privacy, tags: [en], prompt: "With each new technology we adopt, our privacy"}
- {category: space_exploration, tags: [en], prompt: "Since the year 2000, the exploration of space has"}
- {category: remote_work, tags: [en], prompt: "When millions of people began working from home,"}
- {category: healthcare, tags: [en], prompt: "In rich and poor countries alike, health services are struggling to"}
- {category: social_media, tags: [en], prompt: "Within a single generation, social media has changed"}

- {category: artificial_intelligence, tags: [ja], prompt: "これから数十年のうちに、人工知能は"}
- {category: global_economy, tags: [ja], prompt: "ここ数年の世界の経済を振り返ると、"}
- {category: climate_change, tags: [ja], prompt: "気候変動がもたらす問題のなかでも、とりわけ深刻なのは"}
- {category: quantum_computing, tags: [ja], prompt: "研究が進むにつれて、量子コンピュータは"}
- {category: education, tags: [ja], prompt: "いま学校教育の現場では、"}
