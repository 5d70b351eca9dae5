"""Train a small TopK SAE on GPT-2 with SAE-Lens: train_sae.py OUT [PAPER_DATA_FOLDER]

It takes minutes on a CPU, and sees some thousands of times less text than a published SAE. Use it
to try `babel-lens compare`, not to judge what SAEs can do.
"""

import sys

import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from tqdm.auto import tqdm

import babel_lens as bl

BOUNDARY, LATENTS, ACTIVE, CONTEXT = 6, 3072, 32, 128
ROWS = {"prose": 900, "code": 190, "repetition": 150}  # of the fit splits
SAMPLES, BATCH = 786_432, 512

torch.manual_seed(0)
model = bl.load_model("gpt2")
splits = bl.BabelLens.from_pretrained(model).splits(bl.Corpus.paper(*sys.argv[2:]))
pieces = {
    name: s.fit.unfold(1, CONTEXT - 1, CONTEXT - 1).flatten(0, 1) for name, s in splits.items()
}
rows = torch.cat([p[torch.randperm(len(p))[: ROWS[name]]] for name, p in pieces.items()])
rows = torch.nn.functional.pad(rows, (1, 0), value=model.tokenizer.bos_token_id)
with torch.no_grad():
    states = [
        model(batch, stop_at_layer=BOUNDARY)[:, 1:] for batch in tqdm(rows.split(8), "states")
    ]
states = torch.cat(states).flatten(0, 1)
states -= states.mean(1, keepdim=True)

metadata = SAEMetadata(
    model_name="gpt2",
    hook_name=f"blocks.{BOUNDARY}.hook_resid_pre",
    context_size=CONTEXT,
    prepend_bos=True,
    exclude_special_tokens=True,
    model_from_pretrained_kwargs={"center_writing_weights": True},
)
sae = TopKTrainingSAE(TopKTrainingSAEConfig(states.shape[1], LATENTS, k=ACTIVE, metadata=metadata))
sae.b_dec.data = states.mean(0)
steps = SAMPLES // BATCH
settings = SAETrainerConfig(
    SAMPLES, BATCH, lr=1e-3, lr_end=1e-4, lr_warm_up_steps=30, lr_decay_steps=steps // 3
)
batches = iter(lambda: states[torch.randint(len(states), (BATCH,))], None)
SAETrainer(settings, sae, batches).fit().save_inference_model(sys.argv[1])
print(f"Trained on {len(states):,} tokens, {SAMPLES / len(states):.1f} times each.")
