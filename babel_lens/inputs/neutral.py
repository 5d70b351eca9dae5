"""English about nothing in particular. It was written for this package by a language model."""

# Concepts are fitted on these.
OPENINGS = (
    "Last week my brother and I decided to take a look at the old place",
    "The main reason for the change, according to the report, is that many people",
    "When she opened the door, there was nobody there but a man with a",
    "There are three things that you should know about this before you start your",
    "He said on Tuesday that the group had been working on a plan for the",
    "I remember the first time I saw one of these, back when I was a",
    "It is one of the oldest of its kind, and is known for its",
    '"We have talked about it a lot," she said. "I think the',
    "They spent most of the afternoon talking about what had happened at the new",
    "This book is about a young woman who wants to learn more about her",
    "A new study suggests that the way we think about these things has more to",
    "If you are looking for something to do this weekend, why not try a",
    "After a while he turned around and noticed a small group of people near the",
    "The town has a long history, and much of it has to do with",
    "So I asked a friend of mine, who knows a lot about this kind of",
    "Our story begins on an ordinary morning, with a letter and a question about the",
    "Over the past few years, more and more people have become interested in the",
    "What I like best about it is the way that it makes me feel when",
    "The two of them met in 1998, while they were both working at a",
    "Nobody expected much from the event, but it turned out to be a real",
    "One of the most common mistakes is to assume that all of them are the",
    "My mother always used to say that the best part of life is the",
    "As the day went on, we came across a few more signs of the",
    "The picture shows a large room, with a table and a number of other",
    "Today I want to tell you about something that has been on my mind for",
    "Officials said the problem was first noticed by a visitor, who called the local",
    "For many years it was used mainly as a place to keep all kinds of",
    "She had always wanted to be part of it, and now she had her",
    "You can find out more on our website, where we have a guide to",
    "Then he told us a long story about his father and a trip to the",
    "The next chapter looks at the role of these ideas in the development of modern",
    "At first I thought it was just another day, until I heard about the",
)

# Examples are told from these, unless the user gives others.
SENTENCES = (
    "The office opens at nine and closes at five.",
    "She took the list from the drawer and read it again.",
    "A number of changes were made during the first year.",
    "I left my coat on the chair by the door.",
    "This part of the process usually takes a few days.",
    "They said that they would look into it.",
)

# Doses are measured on these, which no concept has been fitted on.
PASSAGES = (
    "The bridge was completed in 1931 and carried a road across the valley until it was "
    "replaced by a wider one. Much of the original stone was used again in nearby buildings, "
    "several of which still stand. It was listed as a monument in 1974.",
    "I was going to write about this last week, but things got in the way. Anyway, here is "
    "where we are now: the boxes are unpacked, most of the shelves are up, and I have finally"
    " found the lamp that went missing on the first day.",
    "The council said on Thursday that it would review the decision after receiving more than"
    " two hundred letters. A spokeswoman added that no date had been set, and that residents "
    "would be told as soon as there was anything to report.",
    "Anna put down her bag and looked around the room. Nothing had changed since the last "
    'time she was here. "You could have called," said her uncle, without turning round. She '
    "shrugged, and sat down in the chair by the window to wait.",
    "To replace the filter, first switch off the unit and remove the front cover. Pull the "
    "old filter straight out, then slide the new one in until it clicks. Put the cover back "
    "on, and check that the light on the side has turned green.",
    "Born in a small town in the north, he was the youngest of five children. He left home at"
    " seventeen and held a series of jobs before joining the company, where he remained for "
    "thirty years. He published two volumes of memoirs after his retirement.",
)

# Longer ones, for the dose later in a text.
ARTICLES = (
    "Kendal is a market town in Cumbria, on the River Kent, about 19 miles north of "
    "Lancaster. It was granted a market in 1189 and grew wealthy on woollen cloth, which was "
    "carried south by packhorse until the canal reached the town in 1819. Much of the centre "
    "is built of grey limestone, and narrow yards run back from the main street towards the "
    "river. The ruins of a castle stand on a low hill to the east. Snuff, shoes and turbines "
    "have all been made there, although tourism now employs more people than any of them. In "
    "December 2015 the river burst its banks, and work on new defences began several years "
    "later.",
    "The committee's second report, issued in March, drew a sharper response than its first. "
    "Three of the regional offices disputed the figures, arguing that temporary staff had "
    "been counted twice, while the auditors maintained that the totals were, if anything, too"
    ' low. "Nobody comes out of this especially well," one member admitted afterwards. A '
    "revised draft was circulated over the summer, but it left out the appendix on leasing "
    "that had caused most of the trouble, and by October the dispute had reached the trade "
    "press. The chair resigned shortly before the annual meeting. Her successor promised a "
    "shorter document, fewer consultants and an answer by spring.",
)
