"""Make the frozen codec's task channels, in a copy of its folder: task_channels.py OUT [DATA]"""

import sys

import babel_lens as bl

CHANNELS = 16
NAMING = {"naming": {"tokens": 32768, "gloss_nulls": 999, "push_nulls": 39, "sites": 4}}

lens = bl.BabelLens.from_pretrained(bl.load_model("gpt2"))
lens = lens.widen(bl.Pairs.builtin("fit"), channels=CHANNELS, afresh=True)
print(lens.name_tasks(bl.Corpus.paper(*sys.argv[2:]), NAMING).overview())
lens.save(sys.argv[1])
