"""What a chat model says to the user before its answer, and after it."""

_START = r"(?i)\A[^\w\"“'‘]{0,12}+(?:(?:oh|ah|wow|well|hey|hi|hello)(?: there)?[,!] )?\K"
# The words must stand alone: "Sure enough" and "Certainly the best" are ordinary prose.
_STOP = r"(?=[*_]{0,2}(?:[!.,:]|\s?[—–]| -|\s?\p{So}|$))"
_PRAISE = (
    r"(?:(?:really|very|truly|such an?) )?(?:great|good|excellent|fantastic|wonderful|interesting"
    r"|fascinating|brilliant|insightful|thoughtful|fun|lovely|amazing|awesome|exciting|intriguing"
    r"|important|smart|fair|nice|perfect|beautiful|delightful)"
)

OPENERS = (
    _START
    + r"(?:(?:sure(?: thing)?|certainly|absolutely|of course(?!,(?! (?:here|i['’]|i can|let)))"
    r"|definitely|gladly|no problem|got it|you bet|you got it"
    r"|(?:okay|ok|alright)(?=[,!.] (?:here|let))"
    rf"|(?:you['’]re|you are) (?:absolutely|completely|totally|so|quite) right){_STOP}"
    r"|(?:i['’]d be|i would be|i['’]m|i am|i['’]ll be) (?:more than )?(?:happy|glad|delighted) "
    r"(?:to|you asked)\b|(?:happy|glad|i['’]d love) to help\b|i can (?:certainly |definitely )?help"
    r"|i love (?:this|that|your) (?:question|idea)|thank(?:s| you) for (?:asking|sharing|reaching "
    r"out|(?:the|your|this) (?:\w+ )?question))",
    _START + rf"(?:what|(?:that|this)(?:['’]s| is| sounds like)|such) an? {_PRAISE}"
    r"(?:,? (?:and )?[\w-]+)?? (?:question|idea|point|topic|request|prompt|observation|plan)s?\b",
    _START + rf"{_PRAISE} (?:question|idea|point|choice|catch|observation)s?{_STOP}",
    _START + rf"that(?:['’]s| is| sounds) {_PRAISE}{_STOP}",
    _START + r"(?:here(?:['’]s| is)|below is) (?:an?|your|the|my) (?:[\w,'’-]+ ){0,4}?"
    r"(?:essay|story|poem|draft|version|rewrite|attempt|response|e-?mail|letter|message|post"
    r"|description|paragraph)\b(?=[^\n]{0,200}:[ *]*$)",
)

# An offer inside quotation marks is a character's.
CLOSING_OFFERS = (
    r"(?i)\b(?:let me know(?<=(?:^|[^\w ] ?|\b(?:please|just|and|or|so|but|do|to) )let me know)"
    r"(?: if| whether| wh\w+| how| and\b|(?=[.!,]))"
    r"|(?:would|do) you (?:like|want|need) (?:me to|(?:any |some )?(?:more|help|further|another))"
    r"|would you like(?: an?| some| to (?:know|hear|see|explore|learn|go|dive|discuss))"
    r"|want me to(?=[^.!\n]{1,200}\?)"
    r"|(?:shall|should) i(?<=(?:^|[.!?,—] ?)\w+ i)(?= [^.!\n]{1,200}\?)"
    r"|if you(?:['’]d| would)? (?:like|want|need|wish|prefer|share|tell me)[^.!?\n]{0,120}?"
    r" i(?: can| could|['’]ll| will|['’]m happy|['’]d be)"
    r"|i c(?:an|ould) [^.!?\n]{1,120}? "
    r"if (?:you(?:['’]d| would)? (?:like|want)|(?:that|it) (?:would )?help)"
    r"|(?:feel free|don['’]t hesitate|do not hesitate) to "
    r"(?:ask|reach out|let me|tell me|share more)"
    r"|(?:happy|glad|i['’]m here|i am here) to (?:help|assist|elaborate|expand|adjust|revise)"
    r"|hope (?:this|that|it|these\s?\w*) helps?|is there anything else"
    r"|(?:can|may) i (?:help|assist)"
    r"|just (?:ask(?=[.!])|say the word))\b"
    r"(?![^\"“”\n]{0,200}+(?<=\S)[\"”])",
)
