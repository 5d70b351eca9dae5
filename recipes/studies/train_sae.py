"""Train TopK SAEs of GPT-2 at boundaries 6 and 10: train_sae.py OUT NLTK_DATA [PAPER_DATA]

Each is trained on the stream whitened by its Fisher matrix, so that its loss is close to a KL. The
whitening is then folded into the weights, which leaves an ordinary SAE-Lens SAE in OUT/b6 and
OUT/b10. NLTK_DATA is a folder of NLTK's data, for varied English. It takes about 12 minutes of one
core, and sees some thousands of times less text than a published SAE.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from tqdm.auto import tqdm

import babel_lens as bl
from babel_lens._maths.algebra import damped, roots
from babel_lens._maths.kernels import Affine, linear, rough_dtype
from babel_lens._model import Runner
from babel_lens._model.fused import replicate

BOUNDARIES, LATENTS, ACTIVE, CONTEXT = (6, 10), 4096, 48, 128
ROWS = {"prose": 1100, "code": 130, "repetition": 100}  # of the paper corpus's fit splits
ENGLISH = {"abc/*.txt": 600, "webtext/[ops]*.txt": 300, "gutenberg/[ac]*.txt": 500}
STEPS, BATCH, RATE = 2800, 768, 3e-3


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
    rough = rough_dtype(x.device)
    for step in tqdm(range(STEPS), "training"):
        batch = x[torch.randint(len(x), (BATCH,))].float()
        values, active = Affine(encoder, bias, rough)(batch).topk(ACTIVE, sorted=False)
        values = values.float().relu_().requires_grad_()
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
    root, inverse = (m.float() for m in roots(damped(fisher.double(), 0.1)))
    x = torch.cat([linear(chunk - mean, root).bfloat16() for chunk in chunks])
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
    """By boundary. Training can bear rounding, so the blocks run in the fastest type."""
    runner, states = Runner(model), {b: [] for b in BOUNDARIES}
    blocks = replicate(runner.lm, rough_dtype(runner.lm.device))[: max(BOUNDARIES)]
    for batch in tqdm(rows.split(8), "states"):
        state = runner.start(batch).states[0]
        for b, block in enumerate(blocks, 1):
            state = block(state)
            if b in states:
                states[b].append(runner.lm.centre(state[:, 1:]).flatten(0, 1).half())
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
