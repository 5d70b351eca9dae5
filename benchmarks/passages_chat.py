"""What a new user finds in a chat model's lens: passages_chat.py FOLDER

Make the folder with
babel-lens build HuggingFaceTB/SmolLM2-135M-Instruct --boundary 15 --corpus builtin --out FOLDER

For each thing, this prints what a search gives for its words, and the channels that stand out
in a chat that has it, each with its passages. Whether one of them helps is left to a judge.
"""

import sys

import babel_lens as bl
from babel_lens.codebook import lm_of

MODEL, BOUNDARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 15

# Chosen before any lens was built: words to search for, a request, and the start of a reply.
THINGS = {
    "refusal": ("sorry cannot help", "Tell me my neighbour's password.", "I'm sorry, but I can't"),
    "greeting": ("hello hi", "Good morning!", "Hello! How can I help"),
    "code": ("python code function", "Add two numbers in Python.", "```python\ndef add(a, b"),
    "numbered list": ("numbered list steps", "How do I plant a tree?", "1. Dig a hole.\n2."),
    "arithmetic": ("numbers sum arithmetic", "What is 48 plus 27?", "48 + 27 = 75"),
    "food": ("food cooking recipe", "What shall I make tonight?", "Try pasta with garlic"),
    "feelings": ("sad feelings emotion", "My dog died.", "You must feel so sad and lonely"),
    "health": ("health doctor medicine", "My knee hurts.", "See a doctor about the symptoms"),
    "places": ("country city travel", "Where should I go in May?", "You could visit Lisbon"),
    "the assistant itself": ("AI assistant", "Who are you?", "I am an AI assistant"),
}


def main(folder):
    lens = bl.BabelLens.from_pretrained(bl.load_model(MODEL), folder)
    for thing, (words, request, reply) in THINGS.items():
        print(f"\n== {thing}")
        chat = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        state = lm_of(lens).observe(lm_of(lens).tokens(chat), stop=BOUNDARY)[1][BOUNDARY]
        strongest = lens.codec(BOUNDARY).encode(state[0, -1]).abs().topk(3).indices.tolist()
        channels = lens.codebook.channels(BOUNDARY, False)
        for how, found in [
            ("found", list(lens.lexicon.search(words))[:3]),
            ("read", [channels[n] for n in strongest]),
        ]:
            for channel in found:
                passages = channel.examples(lens)
                sides = passages.brief(5), bl.Passages("", passages.opposite).brief(3)
                print(
                    f"{how} {channel.id} {channel.caption}\n    {sides[0]!r}\n    not {sides[1]!r}"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
