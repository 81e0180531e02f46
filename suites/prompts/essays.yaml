# 15 model-written requests for a short essay. Their topics, 10 in English and 5 in Japanese, are
# those of the study "On LLM Writing Style, Revisited". completions.yaml has an opening to continue
# on each of the same topics, under the same categories.

- {category: artificial_intelligence, tags: [en], prompt: "Where is artificial intelligence heading? Answer in a short essay."}
- {category: global_economy, tags: [en], prompt: "I'd like a brief essay on how the world economy has shifted over the past few years."}
- {category: climate_change, tags: [en], prompt: "In a short essay, discuss the problems that a warming climate creates."}
- {category: quantum_computing, tags: [en], prompt: "Trace the progress of quantum computers in an essay of a few paragraphs."}
- {category: education, tags: [en], prompt: "Schools and universities are changing. Could you write a short essay on how?"}
- {category: privacy, tags: [en], prompt: "Give me a short essay on what technology means for our privacy."}
- {category: space_exploration, tags: [en], prompt: "Please compose a brief essay on the exploration of space since the year 2000."}
- {category: remote_work, tags: [en], prompt: "What has changed now that so many people work from home? A short essay, please."}
- {category: healthcare, tags: [en], prompt: "Write a compact essay on the pressures that health services are under in different countries."}
- {category: social_media, tags: [en], prompt: "Examine in a short essay the ways social media has reshaped how we live together."}

- {category: artificial_intelligence, tags: [ja], prompt: "人工知能はこれからどこへ向かうのでしょうか。短いエッセイにまとめてください。"}
- {category: global_economy, tags: [ja], prompt: "ここ数年で世界の経済がどう変わったかをテーマに、短めのエッセイをお願いします。"}
- {category: climate_change, tags: [ja], prompt: "気候変動がもたらす問題を、短いエッセイの形で論じてください。"}
- {category: quantum_computing, tags: [ja], prompt: "量子コンピュータの進歩を題材にした短いエッセイを書いてもらえますか。"}
- {category: education, tags: [ja], prompt: "いま学校教育の仕組みはどう変わりつつあるのか、数段落のエッセイにしてください。"}
