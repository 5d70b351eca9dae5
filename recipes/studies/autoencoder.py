"""A model that squeezes a text into one vector, laid out as SONAR is.

That is an M2M100 encoder whose states are averaged, and an M2M100 decoder whose cross-attention
has that average as its only source. A token tells each of them the language.
"""

import hashlib
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoTokenizer, GenerationConfig, M2M100ForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.m2m_100.modeling_m2m_100 import M2M100Encoder

import babel_lens as bl

Vectors = Float[Tensor, "text d_model"]
Tokens = Int[Tensor, "text pos"]

PREFIX = 2  # the decoder starts from a start token and a language token


def pooled(encoder: M2M100Encoder, tokens: Tokens) -> Vectors:
    real = tokens != encoder.config.pad_token_id
    states = encoder(input_ids=tokens, attention_mask=real).last_hidden_state
    return (states * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def as_source(vectors: Vectors) -> BaseModelOutput:
    return BaseModelOutput(last_hidden_state=vectors[:, None])


class Autoencoder:
    """Each half is a hub name or a folder. `bridge` has the decoder's TransformerLens hooks."""

    def __init__(self, encoder: str, decoder: str) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(encoder)
            self.encoder = M2M100Encoder.from_pretrained(encoder, dtype=torch.float32)
            self.decoder = M2M100ForConditionalGeneration.from_pretrained(
                decoder, dtype=torch.float32, attn_implementation="eager"
            )
        except OSError as error:
            raise bl.BabelError(
                f"{encoder} and {decoder} must each be a model's folder, as stand_in.py writes, "
                f"or its name on the hub. {error}"
            ) from error
        self.config = config = self.decoder.config
        # Greedy, whatever beams and lengths the checkpoint was saved with.
        self.decoder.generation_config = GenerationConfig(
            decoder_start_token_id=config.decoder_start_token_id,
            eos_token_id=config.eos_token_id,
            pad_token_id=config.pad_token_id,
        )
        digest = hashlib.sha256()
        for weight in (*self.encoder.parameters(), *self.decoder.parameters()):
            digest.update(weight.detach().numpy())
        self.hash = digest.hexdigest()[:16]
        architecture = type(self.decoder).__name__
        self.bridge = build_bridge_from_module(self.decoder, architecture, hf_config=config).eval()

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """Token ids, with no language token and no end."""
        return self.tokenizer(list(texts), add_special_tokens=False).input_ids

    def prefix(self, language: str) -> list[int]:
        token = self.tokenizer.convert_tokens_to_ids(language)
        if token == self.tokenizer.unk_token_id:
            raise bl.BabelError(f"The model has no language {language!r}. Use a code, as eng_Latn.")
        return [self.config.decoder_start_token_id, token]

    def tokens(self, texts: Sequence[str], language: str) -> Tokens:
        """The decoder's input, padded on the right. The encoder's lacks the first column."""
        prefix, end = self.prefix(language), self.config.eos_token_id
        rows = [torch.tensor([*prefix, *ids, end]) for ids in self.pieces(texts)]
        return pad_sequence(rows, batch_first=True, padding_value=self.config.pad_token_id)

    @torch.no_grad()
    def encode(self, texts: Sequence[str], language: str) -> Vectors:
        return pooled(self.encoder, self.tokens(texts, language)[:, 1:])

    def generate(self, vectors: Vectors, language: str, limit: int) -> Tokens:
        """Greedily, up to `limit` tokens. Hooks on the bridge apply."""
        prefix = torch.tensor(self.prefix(language)).expand(len(vectors), -1)
        return self.decoder.generate(
            encoder_outputs=as_source(vectors), decoder_input_ids=prefix, max_new_tokens=limit
        )

    def decode(self, vectors: Vectors, language: str, limit: int) -> list[str]:
        tokens = self.generate(vectors, language, limit)
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def site(self, boundary: int) -> str:
        """Boundary b enters the decoder's block b. The last is the final state, after its norm."""
        depth = self.config.decoder_layers
        if not 0 <= boundary <= depth:
            raise bl.BabelError(f"The decoder's boundaries are 0 to {depth}, not {boundary}.")
        last = boundary == depth
        return "decoder_ln_final.hook_out" if last else f"decoder_blocks.{boundary}.hook_in"

    @torch.no_grad()
    def record(self, vectors: Vectors, tokens: Tokens, names: Sequence[str]) -> dict[str, Tensor]:
        """What passes these hook points while the decoder reads `tokens`."""
        seen: dict[str, Tensor] = {}
        hooks = [(name, lambda x, hook, name=name: seen.update({name: x})) for name in names]
        with self.bridge.hooks(fwd_hooks=hooks):
            self.decoder.model(encoder_outputs=as_source(vectors), decoder_input_ids=tokens)
        return seen
