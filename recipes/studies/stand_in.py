"""Train a small model of SONAR's layout on the toy languages."""

import random
from pathlib import Path

import torch
import toy_languages as toy
from autoencoder import as_source, pooled
from study import command
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import trange
from transformers import M2M100Config, M2M100ForConditionalGeneration, get_wsd_schedule
from transformers.models.m2m_100.modeling_m2m_100 import M2M100Encoder

WIDTH, NARROW = 64, 12  # numbers in the vector
COUNTS = {1: 8, 2: 8, 3: 4, 4: 2, 6: 1, 8: 1}  # rows to a text, and how often
ROWS = 48  # to a step
SPLIT_ROWS = 1012  # as in FLORES


def halves(vocabulary: int) -> tuple[M2M100Encoder, M2M100ForConditionalGeneration]:
    def config(layers: int) -> M2M100Config:
        sizes = {"layers": layers, "attention_heads": 4, "ffn_dim": 3 * WIDTH, "layerdrop": 0.0}
        both = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
        plain = {"dropout": 0.0, "attention_dropout": 0.0, "init_std": 0.08}
        return M2M100Config(vocab_size=vocabulary, d_model=WIDTH, **both, **plain)

    return M2M100Encoder(config(2)), M2M100ForConditionalGeneration(config(3))


def train(encoder: M2M100Encoder, decoder: M2M100ForConditionalGeneration, steps: int) -> None:
    """Translate between any two languages, or one and itself, through the vector.

    Every third text gets only the vector's first numbers, so one run trains both bottlenecks.
    """
    tokenizer, pool, rng = toy.tokenizer(), toy.propositions("train"), random.Random(0)
    weights = [*encoder.parameters(), *decoder.parameters()]
    optimiser = torch.optim.AdamW(weights, lr=4e-3, betas=(0.9, 0.98), fused=True)
    schedule = get_wsd_schedule(optimiser, steps // 30, steps // 3, steps)

    def tokens(items: list[list[toy.Proposition]], padding: int) -> torch.Tensor:
        languages = rng.choices(toy.LANGUAGES, k=len(items))
        texts = [
            language + " ".join(row.say(language) for row in item) + tokenizer.eos_token
            for language, item in zip(languages, items, strict=True)
        ]
        rows = list(map(torch.tensor, tokenizer(texts).input_ids))
        return pad_sequence(rows, batch_first=True, padding_value=padding)

    for _ in (bar := trange(steps)):
        (count,) = rng.choices(list(COUNTS), list(COUNTS.values()))
        items = [rng.choices(pool, k=count) for _ in range(ROWS // count)]
        kept = torch.ones(len(items), WIDTH)
        kept[::3, NARROW:] = 0
        vectors = kept * pooled(encoder, tokens(items, tokenizer.pad_token_id))
        loss = decoder(encoder_outputs=as_source(vectors), labels=tokens(items, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)


def main(out: Path, steps: int = 4000) -> None:
    """Write the encoders and decoders to OUT, with rows that they never saw in each language."""
    torch.manual_seed(0)
    tokenizer = toy.tokenizer()
    encoder, decoder = halves(len(tokenizer))

    def save(name: str, half: M2M100Encoder | M2M100ForConditionalGeneration) -> None:
        half.save_pretrained(out / name)
        tokenizer.save_pretrained(out / name)

    save("untrained-encoder", encoder)
    save("untrained-decoder", decoder)
    for split in ("validation", "test"):
        rows = toy.propositions(split)[:SPLIT_ROWS]
        for language in toy.LANGUAGES:
            text = "".join(row.say(language) + "\n" for row in rows)
            (out / f"{language}.{split}").write_text(text, encoding="utf-8")
    train(encoder, decoder, steps)
    save("encoder", encoder)
    save("decoder", decoder)
    for weight in encoder.layer_norm.parameters():
        weight.data[NARROW:] = 0
    save("narrow-encoder", encoder)


if __name__ == "__main__":
    command(main)
