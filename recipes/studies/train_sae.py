"""Train TopK SAEs of GPT-2 at boundaries 6 and 10: train_sae.py OUT NLTK_DATA [PAPER_DATA]

Each is trained on the stream whitened by its Fisher matrix, so that its loss is close to a KL. The
whitening is then folded into the weights, which leaves an ordinary SAE-Lens SAE in OUT/b6 and
OUT/b10. NLTK_DATA is a folder of NLTK's data, for varied English. It takes about 22 minutes of one
core, and sees some thousands of times less text than a published SAE.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from tqdm.auto import tqdm

import babel_lens as bl

BOUNDARIES, LATENTS, ACTIVE, CONTEXT = (6, 10), 4096, 48, 128
ROWS = {"prose": 1100, "code": 130, "repetition": 100}  # of the paper corpus's fit splits
ENGLISH = {"abc/*.txt": 600, "webtext/[ops]*.txt": 300, "gutenberg/[ac]*.txt": 500}
STEPS, BATCH, RATE = 2800, 768, 3e-3
DAMPING = 0.1  # of the Fisher matrix, whose mean eigenvalue is 1


def text_rows(lens, nltk, corpus):
    streams = [(split.fit.flatten(), ROWS[name]) for name, split in lens.splits(corpus).items()]
    for pattern, count in ENGLISH.items():
        files = sorted((nltk / "corpora").glob(pattern))
        text = "\n".join(" ".join(f.read_text("latin-1")[:400_000].split()) for f in files)
        ids = lens.model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        streams.append((torch.tensor(ids), count))
    pieces = [(stream.unfold(0, CONTEXT - 1, CONTEXT - 1), count) for stream, count in streams]
    rows = torch.cat([rows[torch.randperm(len(rows))[:count]] for rows, count in pieces])
    return F.pad(rows, (1, 0), value=lens.model.tokenizer.bos_token_id)


def train(x):
    """The encoder, its bias and the decoder. Only the active latents' rows get a gradient."""
    decoder = F.normalize(x[torch.randperm(len(x))[:LATENTS]] + torch.randn(LATENTS, x.shape[1]))
    weights = [0.3 * decoder, torch.zeros(LATENTS), decoder]
    encoder, bias, decoder = (weight.requires_grad_() for weight in weights)
    optimiser = torch.optim.Adam(weights, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(1, (step + 1) / 30, 2 * (1 - step / STEPS))
    )
    for step in tqdm(range(STEPS), "training"):
        batch = x[torch.randint(len(x), (BATCH,))].float()
        values, active = F.linear(batch, encoder.data, bias.data).topk(ACTIVE, sorted=False)
        values = values.relu_().requires_grad_()
        rebuilt = F.embedding_bag(active, decoder, per_sample_weights=values, mode="sum")
        loss = (rebuilt - batch).square().mean()
        loss.backward()
        slopes = values.grad * (values > 0)
        pulled = F.embedding_bag(active, encoder, per_sample_weights=slopes, mode="sum")
        ((pulled * batch).sum() + (bias[active] * slopes).sum()).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        decoder.data = F.normalize(decoder.data)
        if step % 100 == 99:
            tqdm.write(f"step {step + 1}: {loss.item():.3f} of the variance is left")
    return encoder.data, bias.data, decoder.data


def fit_sae(chunks, fisher, boundary):
    mean = torch.stack([chunk.float().mean(0) for chunk in chunks]).mean(0)
    values, axes = torch.linalg.eigh(fisher.double())
    root, inverse = ((axes * (values + DAMPING) ** p @ axes.T).float() for p in (0.5, -0.5))
    x = torch.cat([((chunk - mean) @ root).bfloat16() for chunk in chunks])
    scale = x[::16].float().square().mean().sqrt()
    encoder, bias, decoder = train(x.div_(scale))
    metadata = SAEMetadata(
        model_name="gpt2",
        hook_name=f"blocks.{boundary}.hook_resid_pre",
        context_size=CONTEXT,
        prepend_bos=True,
        exclude_special_tokens=True,
        model_from_pretrained_kwargs={"center_writing_weights": True},
    )
    sae = TopKSAE(TopKSAEConfig(len(mean), LATENTS, k=ACTIVE, metadata=metadata))
    sae.W_enc.data, sae.b_enc.data = root @ encoder.T / scale, bias
    sae.W_dec.data, sae.b_dec.data = decoder @ inverse * scale, mean
    return sae


@torch.no_grad()
def gather_states(model, rows):
    """By boundary, centred, and without position 0. Training can bear half precision."""
    states = {b: [] for b in BOUNDARIES}

    def keep(state, hook, b):
        states[b].append((state - state.mean(-1, keepdim=True))[:, 1:].flatten(0, 1).half())

    hooks = [(f"blocks.{b - 1}.hook_resid_post", partial(keep, b=b)) for b in BOUNDARIES]
    for batch in tqdm(rows.split(8), "states"):
        model.run_with_hooks(batch, fwd_hooks=hooks, stop_at_layer=max(BOUNDARIES))
    return states


if __name__ == "__main__":
    torch.manual_seed(0)
    lens = bl.BabelLens.from_pretrained(bl.load_model("gpt2"))
    rows = text_rows(lens, Path(sys.argv[2]), bl.Corpus.paper(*sys.argv[3:]))
    states = gather_states(lens.model, rows)
    for b in BOUNDARIES:
        torch.manual_seed(b)
        fit_sae(states.pop(b), lens.fisher(b), b).save_model(Path(sys.argv[1]) / f"b{b}")
        print(f"Trained at boundary {b} on {rows[:, 1:].numel():,} tokens.", flush=True)
