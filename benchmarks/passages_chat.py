"""What a new user finds in a chat model's lens: passages_chat.py FOLDER

Make the folder with
babel-lens build HuggingFaceTB/SmolLM2-135M-Instruct --boundary 15 --corpus builtin --out FOLDER

For each thing, this prints the best match for each of its words, and the two strongest channels at
the end of a chat that has it, each with its passages. Whether one of them helps is left to a judge.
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
    lm, channels = lm_of(lens), lens.codebook.channels(BOUNDARY, full=False)

    def show(how, channel, is_high=True):
        found = channel.examples(lens)
        side = found if is_high else bl.Passages("", found.opposite)
        print(f"{how}: {channel.id} {channel.caption}\n    {side.brief(5)!r}", flush=True)

    for thing, (words, request, reply) in THINGS.items():
        print(f"\n== {thing}")
        matches = (lens.lexicon.search(word) for word in words.split())
        for entry in {found[0].id: found[0] for found in matches if found}.values():
            show("searched", entry)
        chat = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        state = lm.observe(lm.tokens(chat), stop=BOUNDARY)[1][BOUNDARY]
        sigmas = lens.codec(BOUNDARY).encode(state[0, -1])
        for index in sigmas.abs().topk(2).indices.tolist():
            show(f"read at {sigmas[index]:+.1f} sigmas", channels[index], sigmas[index] > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
