"""What a new user finds in a chat model's lens: passages_chat.py FOLDER

Make the folder with
babel-lens build HuggingFaceTB/SmolLM2-135M-Instruct --boundary 15 --corpus builtin --out FOLDER

For each thing, this prints what `lens.find` gives for its words, and the channels that stand out
in a chat that has it, each with its passages. Whether one of them helps is left to a judge.
"""

import sys

import babel_lens as bl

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
