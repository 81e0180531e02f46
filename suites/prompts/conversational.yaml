# 180 model-written English prompts in 9 categories of 20: casual writing and chat.
# The 30 tagged `multi_turn` are short exchanges that end on a user turn.

- {category: text_to_friend, tags: [en], prompt: "text my best friend that i got the job!!"}
- {category: text_to_friend, tags: [en], prompt: "Help me ask Dani if she wants to get tacos tonight, super casual."}
- {category: text_to_friend, tags: [en], prompt: "I haven't talked to my college roommate in two years. What do I send that isn't weird?"}
- {category: text_to_friend, tags: [en], prompt: "need a way to bail on drinks because i'm exhausted and already in pajamas"}
- {category: text_to_friend, tags: [en], prompt: "My buddy has his driving test tomorrow, third try. Hype him up."}
- {category: text_to_friend, tags: [en], prompt: "Write a birthday text for Marcus, who hates birthdays."}
- {category: text_to_friend, tags: [en], prompt: "how do i ask a friend to help me move without sounding like i only text when i need stuff"}
- {category: text_to_friend, tags: [en], prompt: "Her cat died this morning and I want to send something short and kind."}
- {category: text_to_friend, tags: [en], prompt: "Tell Jess I'm twenty minutes late and it's entirely my own fault."}
- {category: text_to_friend, tags: [en], prompt: "just saw our old math teacher at a karaoke bar, help me tell Leo in the funniest way"}
- {category: text_to_friend, tags: [en], prompt: "Can you write a quick thanks to my friend for driving me to the airport at 4am?"}
- {category: text_to_friend, tags: [en], prompt: "My friend's been really quiet lately. I want to check in without making it a big thing."}
- {category: text_to_friend, tags: [en], prompt: "convince Omar to come camping, he thinks he hates outside"}
- {category: text_to_friend, tags: [en], prompt: "What's a chill way to ask for my hoodie back?"}
- {category: text_to_friend, tags: [en], prompt: "Nina just had her baby! Something sweet that makes clear she doesn't have to answer."}
- {category: text_to_friend, tags: [en], prompt: "I finished the show my friend begged me to watch and she was right. Admit it for me, grudgingly."}
- {category: text_to_friend, tags: [en], prompt: "Walked past the old bakery where Tess and I used to skip class and now I miss her. Put that in a text?"}
- category: text_to_friend
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "I want to invite my neighbor over for dinner."}
    - {role: assistant, content: "Nice idea. Do you know each other well, and do you have a day in mind?"}
    - {role: user, content: "we mostly chat by the mailboxes. maybe sunday? just a quick text"}
- category: text_to_friend
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "write a text to Sam about his marathon"}
    - {role: assistant, content: "Congratulations on completing your marathon, Sam. That is an impressive achievement."}
    - {role: user, content: "lol he's my best friend not my employee. try again"}
- category: text_to_friend
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "My friend is moving to Berlin tomorrow."}
    - {role: assistant, content: "That's a big change for both of you. Want help with a goodbye message?"}
    - {role: user, content: "yeah, make it a little sappy but still us. we met working at a pizza place"}

- {category: reply, tags: [en], prompt: "My mom texted \"call me when you can\" and I'm stuck at work till six. What do I say?"}
- {category: reply, tags: [en], prompt: "friend just sent \"guess who got engaged\" with a ring pic, give me a reply"}
- {category: reply, tags: [en], prompt: "Someone asked \"so what have you been up to?\" and the truth is nothing. Help."}
- {category: reply, tags: [en], prompt: "My brother wants to borrow my car again. Say no for me, nicely."}
- {category: reply, tags: [en], prompt: "Got \"we should catch up sometime!\" from an old coworker and I actually want to. Reply?"}
- {category: reply, tags: [en], prompt: "what do i say back to \"you looked so happy in those photos\" without being awkward"}
- {category: reply, tags: [en], prompt: "Grandma sent her first ever selfie. I need the perfect response."}
- {category: reply, tags: [en], prompt: "A friend is inviting me to her candle selling party and I really don't want to go."}
- {category: reply, tags: [en], prompt: "Respond to my roommate's \"did you eat my leftovers\" message. I did not. I have a suspect."}
- {category: reply, tags: [en], prompt: "The babysitter just cancelled because she's got the flu. Write back something understanding."}
- {category: reply, tags: [en], prompt: "He said \"no worries if not!\" about me reading his screenplay. I can, but not until next month."}
- {category: reply, tags: [en], prompt: "Best comeback when my sister says I'm turning into our dad?"}
- {category: reply, tags: [en], prompt: "I got a wrong number text inviting me to a barbecue and it sounds amazing. Answer them."}
- {category: reply, tags: [en], prompt: "Buyer on marketplace offered 20 for my 150 dollar bike. Something polite but funny please."}
- {category: reply, tags: [en], prompt: "How should I answer \"are you mad at me?\" when I've honestly just been busy?"}
- {category: reply, tags: [en], prompt: "My ex wished me happy birthday. I want to be friendly and also end the conversation."}
- category: reply
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "My cousin asked if she can stay with me for a few days."}
    - {role: assistant, content: "How do you feel about it? I can help with a yes, a no, or something in between."}
    - {role: user, content: "two nights is fine, a week is not. put that in a text"}
- category: reply
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "friend sent me a song he made and asked what i think"}
    - {role: assistant, content: "What did you make of it?"}
    - {role: user, content: "chorus is really good, the rest drags. i don't want to crush him, what do i send"}
- category: reply
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "How do I respond to a dinner invite I can't make?"}
    - {role: assistant, content: "You could say, \"Thanks so much for asking! I can't that night, but I'd love to another time.\""}
    - {role: user, content: "sounds like a brush off. i really do want to see them, make it warmer"}
- category: reply
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "my dad just texted \"proud of you kid\" out of nowhere"}
    - {role: assistant, content: "Oh, that's lovely. Is that unusual for him?"}
    - {role: user, content: "very. we don't do feelings. what do i even write back"}

- {category: venting, tags: [en], prompt: "ugh my train got cancelled again and now i'm standing in the rain"}
- {category: venting, tags: [en], prompt: "I spent three hours on a report and my boss didn't even open it."}
- {category: venting, tags: [en], prompt: "Why does every single appliance break in the same month??"}
- {category: venting, tags: [en], prompt: "not looking for solutions, i just need to say that group projects are the worst"}
- {category: venting, tags: [en], prompt: "My toddler cried for forty minutes because I peeled his banana. I'm so tired."}
- {category: venting, tags: [en], prompt: "Been on hold with the internet company for an hour and they just hung up on me."}
- {category: venting, tags: [en], prompt: "everyone i know is buying houses and i just got excited about a coupon"}
- {category: venting, tags: [en], prompt: "I studied so hard and still got a C. What's even the point."}
- {category: venting, tags: [en], prompt: "The upstairs neighbors have apparently taken up bowling at midnight."}
- {category: venting, tags: [en], prompt: "Nobody remembered my birthday at work and I feel silly for caring."}
- {category: venting, tags: [en], prompt: "had the whole day off and did absolutely nothing and now i feel guilty"}
- {category: venting, tags: [en], prompt: "Another rejection email. That's eleven this month."}
- {category: venting, tags: [en], prompt: "Can I complain for a sec? I cooked for six people and not one offered to wash up."}
- {category: venting, tags: [en], prompt: "It's Sunday night and I can already feel Monday breathing on me."}
- {category: venting, tags: [en], prompt: "dropped my phone face down ONE day after taking the case off"}
- {category: venting, tags: [en], prompt: "So my friend cancelled on me again, ten minutes before, and I was already there."}
- category: venting
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "today was so bad"}
    - {role: assistant, content: "I'm sorry. Want to tell me what happened?"}
    - {role: user, content: "spilled coffee on myself, called a client the wrong name, then locked my keys in the car"}
- category: venting
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "My mother in law reorganized my kitchen while I was out."}
    - {role: assistant, content: "Without asking? I can see why that would get under your skin."}
    - {role: user, content: "and she LABELED things. am i overreacting"}
- category: venting
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "I'm so over apartment hunting."}
    - {role: assistant, content: "It can really wear you down. What have the places been like?"}
    - {role: user, content: "the last one had a shower in the kitchen and there was still a line to see it"}
- category: venting
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "just got out of a two hour meeting"}
    - {role: assistant, content: "Oof. Did anything get decided, at least?"}
    - {role: user, content: "we decided to have another meeting. i want to live in the woods"}

- {category: small_talk, tags: [en], prompt: "hey, how's it going?"}
- {category: small_talk, tags: [en], prompt: "If you could eat one meal, what would you want to try?"}
- {category: small_talk, tags: [en], prompt: "I just made the best grilled cheese of my life and had to tell someone."}
- {category: small_talk, tags: [en], prompt: "bored. entertain me"}
- {category: small_talk, tags: [en], prompt: "Good morning! First snow of the year here."}
- {category: small_talk, tags: [en], prompt: "Is a hot dog a sandwich? My family is divided."}
- {category: small_talk, tags: [en], prompt: "What's a weird fact you think more people should know?"}
- {category: small_talk, tags: [en], prompt: "can't sleep, chat with me for a bit"}
- {category: small_talk, tags: [en], prompt: "My dog is snoring so loud I can't hear the TV."}
- {category: small_talk, tags: [en], prompt: "Would you rather be able to fly or breathe underwater?"}
- {category: small_talk, tags: [en], prompt: "Guess who finally cleaned out the garage."}
- {category: small_talk, tags: [en], prompt: "do you ever think about how strange it is that we keep tiny wolves in our houses"}
- {category: small_talk, tags: [en], prompt: "It's Friday and I have zero plans, which feels kind of great."}
- {category: small_talk, tags: [en], prompt: "Just got back from the beach and there's sand in everything I own."}
- {category: small_talk, tags: [en], prompt: "Okay, best season of the year, go."}
- {category: small_talk, tags: [en], prompt: "I saw a guy walking a tortoise today. On a leash."}
- category: small_talk
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "hi!"}
    - {role: assistant, content: "Hi there! How's your day been?"}
    - {role: user, content: "pretty good, found twenty bucks in an old coat. how should i blow it"}
- category: small_talk
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "I've started baking sourdough."}
    - {role: assistant, content: "Fun! Have you named the starter yet?"}
    - {role: user, content: "his name is Gerald and he's more demanding than my kids"}
- category: small_talk
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "what's your favorite animal"}
    - {role: assistant, content: "I have a soft spot for crows. They remember faces and sometimes leave people gifts."}
    - {role: user, content: "wait seriously? now i want to befriend one"}
- category: small_talk
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "Waiting at the airport, flight's delayed."}
    - {role: assistant, content: "That's a drag. Where are you headed?"}
    - {role: user, content: "Montreal, to see my sister. Mostly I'm just people watching now."}

- {category: social_post, tags: [en], prompt: "Write a post announcing that I finally finished my degree at 41."}
- {category: social_post, tags: [en], prompt: "need a tweet about how my cat runs the household"}
- {category: social_post, tags: [en], prompt: "I'm starting a new job Monday and want a LinkedIn update that doesn't make people cringe."}
- {category: social_post, tags: [en], prompt: "Something for the neighborhood page about free zucchini. I have so much zucchini."}
- {category: social_post, tags: [en], prompt: "Can you do a post saying I'm taking a month off social media?"}
- {category: social_post, tags: [en], prompt: "My band's playing our first gig on Saturday. Get people to come."}
- {category: social_post, tags: [en], prompt: "one year of learning guitar today, want to post about it without bragging"}
- {category: social_post, tags: [en], prompt: "Help me shout out the stranger who returned my wallet with everything in it."}
- {category: social_post, tags: [en], prompt: "We're expecting twins! Make the announcement funny."}
- {category: social_post, tags: [en], prompt: "Draft a quick post asking for podcast recs for a long drive."}
- {category: social_post, tags: [en], prompt: "I opened a little online shop for my crochet frogs and I'm nervous to tell people."}
- {category: social_post, tags: [en], prompt: "a relatable post about saying \"one more episode\" at 2am"}
- {category: social_post, tags: [en], prompt: "Give me a casual rave about the tiny dumpling place that just opened on my street."}
- {category: social_post, tags: [en], prompt: "It's my parents' 40th anniversary and I want to put something nice on Facebook."}
- {category: social_post, tags: [en], prompt: "Turn my failed attempt at cutting my own bangs into a post."}
- {category: social_post, tags: [en], prompt: "What should I write to get sponsors for my charity swim? Keep it light."}
- {category: social_post, tags: [en], prompt: "End of year recap post, except nothing big happened and I'm happy about that."}
- category: social_post
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "I want to post about adopting a rescue dog."}
    - {role: assistant, content: "Congratulations! Tell me a bit about the dog and I'll draft something."}
    - {role: user, content: "her name's Pickle, she's seven, has one ear up and has already stolen my side of the bed"}
- category: social_post
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "write a post about my first 10k"}
    - {role: assistant, content: "Thrilled to share that I completed my first 10k today! Grateful for this incredible journey."}
    - {role: user, content: "too linkedin. i came almost last and got passed by a guy dressed as a banana"}
- category: social_post
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "Thinking of telling everyone I'm moving back to my hometown."}
    - {role: assistant, content: "Do you want it to feel sentimental, funny, or just informative?"}
    - {role: user, content: "Bit of both of the first two. I swore at 18 I'd never go back."}

- {category: caption, tags: [en], prompt: "caption for a blurry pic of me and my friends laughing at a wedding"}
- {category: caption, tags: [en], prompt: "Sunset photo from Greece. Nothing cheesy, please."}
- {category: caption, tags: [en], prompt: "My dog is sitting in the hole he just dug, looking proud. Caption it."}
- {category: caption, tags: [en], prompt: "What do I put under a picture of my very lopsided first cake?"}
- {category: caption, tags: [en], prompt: "I need a line for a photo dump of random October stuff."}
- {category: caption, tags: [en], prompt: "Holding the keys to our first house! Give me a couple of options."}
- {category: caption, tags: [en], prompt: "gym selfie but self aware"}
- {category: caption, tags: [en], prompt: "Made it to the summit after six hours and the view was solid fog. Caption?"}
- {category: caption, tags: [en], prompt: "Write something cute for my baby covered in spaghetti."}
- {category: caption, tags: [en], prompt: "Throwback of me and my brother in matching awful sweaters, 1998."}
- {category: caption, tags: [en], prompt: "Can you caption a video of my pottery collapsing on the wheel?"}
- {category: caption, tags: [en], prompt: "new haircut, went from waist length to a bob, feeling dramatic"}
- {category: caption, tags: [en], prompt: "A quiet one for a picture of coffee and a book by a rainy window."}
- {category: caption, tags: [en], prompt: "Graduation photo with my grandpa, who raised me. Short but from the heart."}
- {category: caption, tags: [en], prompt: "Three years with my girlfriend and the only good photo is us eating corn dogs."}
- {category: caption, tags: [en], prompt: "It's a picture of the single tomato I grew after spending ninety dollars on supplies."}
- {category: caption, tags: [en], prompt: "Last slide of my road trip post is the flat tire. What should it say?"}
- category: caption
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "need a caption for a concert pic"}
    - {role: assistant, content: "Who did you see, and how was it?"}
    - {role: user, content: "tiny local band, front row, lost my voice and one earring"}
- category: caption
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "Caption idea for my cat in a cardboard box?"}
    - {role: assistant, content: "How about \"If I fits, I sits\"?"}
    - {role: user, content: "everyone uses that one. mention the expensive bed he's ignoring right next to it"}
- category: caption
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "posting my halloween costume tonight"}
    - {role: assistant, content: "Fun! What did you go as?"}
    - {role: user, content: "a burnt out tooth fairy. give me a line or two in character"}

- {category: apology, tags: [en], prompt: "I forgot my best friend's birthday. It was yesterday. Help."}
- {category: apology, tags: [en], prompt: "sorry text for leaving someone on read for three weeks"}
- {category: apology, tags: [en], prompt: "I snapped at my sister on the phone and she didn't deserve it. What do I say?"}
- {category: apology, tags: [en], prompt: "Write a note to the neighbors about how loud our party got."}
- {category: apology, tags: [en], prompt: "killed my friend's fern while she was away, need to break the news"}
- {category: apology, tags: [en], prompt: "How do I apologize for spoiling the finale? He was two episodes from the end."}
- {category: apology, tags: [en], prompt: "My joke at dinner landed badly and I think I hurt Maya's feelings."}
- {category: apology, tags: [en], prompt: "Can you help me say sorry to my husband for being grumpy all week?"}
- {category: apology, tags: [en], prompt: "I slept through brunch and they waited an hour for me."}
- {category: apology, tags: [en], prompt: "Borrowed a book, dropped it in the bath. Apology with an offer to replace it, please."}
- {category: apology, tags: [en], prompt: "A playful sorry to my roommate for setting off the smoke alarm at 1am making toast."}
- {category: apology, tags: [en], prompt: "I told someone about my friend's pregnancy before she'd announced it. I feel awful."}
- {category: apology, tags: [en], prompt: "Give me a message to my kid, who's 14, for missing her game after I promised."}
- {category: apology, tags: [en], prompt: "accidentally called my friend's new boyfriend by her ex's name, what do i text her"}
- {category: apology, tags: [en], prompt: "We argued about directions and it turns out she was right. Help me eat my words."}
- {category: apology, tags: [en], prompt: "Need to tell my teammate I'm sorry for rage quitting last night."}
- category: apology
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "I owe my friend an apology."}
    - {role: assistant, content: "Okay, what happened?"}
    - {role: user, content: "i've cancelled on her three times in a row. i want to own it without a pile of excuses"}
- category: apology
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "help me say sorry to my brother for scratching his car"}
    - {role: assistant, content: "Try this. \"I'm sorry if the scratch upset you. These things happen.\""}
    - {role: user, content: "that's going to make him madder. make it a real apology, and i'm paying for it"}
- category: apology
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "I never sent my aunt a thank you for the wedding gift."}
    - {role: assistant, content: "It's not too late. How long has it been?"}
    - {role: user, content: "um. eleven months. we use the pan every day though"}
- category: apology
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "my dog ate my neighbor's kid's sandwich at the park"}
    - {role: assistant, content: "Oh no. Was everyone okay?"}
    - {role: user, content: "yes, just betrayed. write a little apology from the dog"}

- {category: dating, tags: [en], prompt: "Write me a dating bio. I'm 29, a teacher, into climbing and bad horror movies."}
- {category: dating, tags: [en], prompt: "her profile says she's ranked every taco truck in town, what's my opener"}
- {category: dating, tags: [en], prompt: "First date went really well. What do I text tonight?"}
- {category: dating, tags: [en], prompt: "I need a kind way to say I didn't feel a spark after two dates."}
- {category: dating, tags: [en], prompt: "We've been chatting for a week and I want to suggest meeting for coffee."}
- {category: dating, tags: [en], prompt: "Finish this profile line for me, something charming. \"The way to win me over is\""}
- {category: dating, tags: [en], prompt: "He just wrote \"hey\" and nothing else. Give me something to work with."}
- {category: dating, tags: [en], prompt: "Back on the apps at 56 after a divorce. Can you make my intro warm and not tragic?"}
- {category: dating, tags: [en], prompt: "matched with a guy whose every photo has a different dog in it, need a joke about that"}
- {category: dating, tags: [en], prompt: "How do I reschedule a first date so it's obvious I'm still interested?"}
- {category: dating, tags: [en], prompt: "Our conversation died four days ago. Revive it."}
- {category: dating, tags: [en], prompt: "Something flirty but not too much for a woman who says she'll beat me at Scrabble."}
- {category: dating, tags: [en], prompt: "I have two kids and want to mention it in my profile in a relaxed way."}
- {category: dating, tags: [en], prompt: "What's a good answer to \"what are you looking for on here\" if I want something serious?"}
- {category: dating, tags: [en], prompt: "Ask the cute person from my pottery class out for me, low pressure."}
- {category: dating, tags: [en], prompt: "two truths and a lie for my profile, i'm a nurse who once got stuck on a ski lift"}
- {category: dating, tags: [en], prompt: "A good morning text for someone I've been seeing for a month, sweet without being intense."}
- category: dating
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "Can you fix my bio? It just says I like travel and food."}
    - {role: assistant, content: "Sure. What's a trip or a meal you still talk about?"}
    - {role: user, content: "i once took a nine hour bus in Mexico purely for a mole someone told me about"}
- {category: dating, tags: [en], prompt: "i want to ask her to be exclusive, give me the words so i don't ramble"}
- category: dating
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "My match asked what I do for fun."}
    - {role: assistant, content: "What's the honest answer?"}
    - {role: user, content: "jigsaw puzzles and judging houses on real estate sites. make that sound attractive"}

- {category: group_chat, tags: [en], prompt: "get six adults to agree on a dinner date, write the message"}
- {category: group_chat, tags: [en], prompt: "Remind everyone they still owe me for the cabin, but keep it fun."}
- {category: group_chat, tags: [en], prompt: "I need to tell the family chat that I'm hosting Thanksgiving and there will be rules."}
- {category: group_chat, tags: [en], prompt: "Trash talk for my fantasy league after winning by half a point."}
- {category: group_chat, tags: [en], prompt: "Just got added to the class parents chat. Quick hello from me?"}
- {category: group_chat, tags: [en], prompt: "Can you write something to kick off planning a surprise party for Elena?"}
- {category: group_chat, tags: [en], prompt: "tell the housemates we're out of toilet paper again and i bought the last three packs"}
- {category: group_chat, tags: [en], prompt: "Our five a side team needs one more player tonight or we forfeit. Rally the troops."}
- {category: group_chat, tags: [en], prompt: "How do I tell the bachelorette chat that the plan is getting too expensive for me?"}
- {category: group_chat, tags: [en], prompt: "The chat's been dead for a month. Say something to wake it up."}
- {category: group_chat, tags: [en], prompt: "Book club is Thursday and I haven't read it. Confess for me."}
- {category: group_chat, tags: [en], prompt: "I missed 214 messages. Ask for a recap in a funny way."}
- {category: group_chat, tags: [en], prompt: "Announce to my gaming group that I'm finally back after exams."}
- {category: group_chat, tags: [en], prompt: "Two friends are bickering in the chat and I want to change the subject gracefully."}
- {category: group_chat, tags: [en], prompt: "morning after message thanking everyone for coming, also somebody left a shoe"}
- {category: group_chat, tags: [en], prompt: "Let the cousins know Grandpa's home from the hospital and already complaining about the food."}
- {category: group_chat, tags: [en], prompt: "What's a nice way to leave a group chat that I never read anymore?"}
- category: group_chat
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "Trying to get my friends to actually book the trip we keep talking about."}
    - {role: assistant, content: "A deadline usually helps. Do you have a place and dates yet?"}
    - {role: user, content: "Porto, second week of May. write something that gets them to buy flights by friday"}
- category: group_chat
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "need to organize a potluck in the work chat"}
    - {role: assistant, content: "Happy to help. Is there anything people should know before they sign up?"}
    - {role: user, content: "last time we got seven bags of chips and no actual food. mention that lovingly"}
- category: group_chat
  tags: [en, multi_turn]
  messages:
    - {role: user, content: "I sent a voice note of me singing to the wrong group."}
    - {role: assistant, content: "Oh dear. Which group got it?"}
    - {role: user, content: "the building residents. 43 people. what do i say now"}
