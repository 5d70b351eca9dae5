"""Texts and chats into token ids, and ids back into text, by the tokenizer's own conventions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, TypeAlias

import jinja2
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens.errors import BabelError

Chat: TypeAlias = Sequence[Mapping[str, Any]]
Prompts: TypeAlias = str | Chat | Sequence[str | Chat] | Tensor

LONGEST_TOKEN = 256  # characters; lets hopelessly long text be refused before it is tokenised
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")  # in a chat template
CORPUS_DATE = datetime(2024, 7, 26)  # what Llama 3's template says when it has no clock
NOT_PROMPTS = (
    "Expected a string, a chat of {'role': ..., 'content': ...} messages, a list of either, "
    "or integer token ids shaped [batch, pos]."
)


def is_chat(value: object) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(message, Mapping) for message in value)  # type: ignore[attr-defined]


def as_mask(mask: Tensor) -> Bool[Tensor, "batch pos"]:
    return torch.atleast_2d(torch.as_tensor(mask)).bool()


def require_torch_defaults() -> None:
    """The package makes its small tensors without naming a dtype or a device."""
    dtype, device = torch.get_default_dtype(), torch.get_default_device()
    if dtype != torch.float32 or device.type != "cpu":
        raise BabelError(
            f"PyTorch's default is {dtype} on {device}, and babel-lens needs torch.float32 on cpu. "
            "Set the default back, and convert or move the model itself with model.to(...)."
        )


class TextSide:
    """The side of a `LanguageModel` that faces text."""

    model: Any
    name: str
    is_bridge: bool
    n_ctx: int
    n_vocab: int

    @property
    def device(self) -> torch.device:
        return self.model.W_E.device

    @property
    def tokenizer(self) -> Any:
        if self.model.tokenizer is None:
            raise BabelError("This model has no tokenizer. Pass token ids instead of text.")
        return self.model.tokenizer

    @property
    def has_turns(self) -> bool:
        return bool(getattr(self.model.tokenizer, "chat_template", None))

    @property
    def start_token(self) -> int:
        """What comes before a text: BOS or, for a tokenizer with none, the end of another text."""
        bos = self.tokenizer.bos_token_id
        return self.tokenizer.eos_token_id if bos is None else bos

    @property
    def end_tokens(self) -> list[int]:
        """What ends a text or a turn, by the tokenizer, generation settings and chat template."""
        listed = self._generation_ends()
        ends = [getattr(self.model.tokenizer, "eos_token_id", None)]
        ends += listed if isinstance(listed, list | tuple) else [listed]
        with suppress(BabelError):  # it has no template, or one that refuses so plain a chat
            mark = "\N{SECTION SIGN}"
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
            after = self.encode(self.transcript(chat).rpartition(mark)[2]).tolist()
            added = self.tokenizer.added_tokens_decoder
            marks = [token for token in after if token in added and added[token].content.strip()]
            ends += marks[:1]
        return [end for end in dict.fromkeys(ends) if end is not None]

    def _generation_ends(self) -> int | list[int] | None:
        """A HookedTransformer keeps no generation settings, but they lie beside its tokenizer."""
        from transformers import GenerationConfig

        if self.is_bridge:
            return self.model.original_model.generation_config.eos_token_id
        if source := self.model.cfg.tokenizer_name:
            with suppress(OSError):  # not every checkpoint has the file
                return GenerationConfig.from_pretrained(source, local_files_only=True).eos_token_id
        return None

    def encode(self, text: str) -> Int[Tensor, "token"]:
        """A long stream of ids, with no special token added."""
        if broken := re.search("[\ud800-\udfff]", text):
            raise BabelError(f"The text holds {broken[0]!a}, half of a character. Remove it.")
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return torch.tensor(ids, dtype=torch.long)

    def spell(self, ids: Iterable[int]) -> list[str]:
        """Each token as it reads inside a text. Part of a character is shown as in `<0xE6>`."""
        return [_readable(self._bytes(int(token))) for token in ids]

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """A run of tokens as it reads inside a text, with or without the `special` ones."""
        if self.model.tokenizer is None:
            return "".join(self.spell(ids))
        added = {} if special else self.tokenizer.added_tokens_decoder
        kept = [token for token in map(int, ids) if not (token in added and added[token].special)]
        first, text = self._decoded(kept[:1]), self._decoded(kept)
        if PART_OF_A_CHARACTER in first + text:
            return _readable(b"".join(map(self._bytes, kept)))
        # SentencePiece drops the space that a text begins with.
        return "".join(self.spell(kept[:1])) + text.removeprefix(first)

    def _decoded(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _bytes(self, token: int) -> bytes:
        tokenizer = self.model.tokenizer
        piece = None if tokenizer is None else tokenizer.convert_ids_to_tokens(token)
        if piece is None:  # an embedding often has spare rows
            return f"<{token}>".encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        if piece.startswith(SPACE_MARK):
            return piece.replace(SPACE_MARK, " ").encode()
        text = self._decoded([token])
        if PART_OF_A_CHARACTER in text and set(piece) <= _byte_letters().keys():
            return bytes(_byte_letters()[letter] for letter in piece)
        return text.encode()

    def render(self, chat: Chat) -> str:
        """A chat as a prompt: an answer that has been started goes on, and any other is begun."""
        return self._lay_out(chat, closed=False)

    def transcript(self, chat: Chat) -> str:
        """A chat as a corpus holds it: its turns are closed, and it is the same on every day."""
        return self._lay_out(chat, closed=True)

    def _lay_out(self, chat: Chat, closed: bool) -> str:
        if not is_chat(chat) or not all("role" in message for message in chat):
            raise BabelError(NOT_PROMPTS)
        if not self.tokenizer.chat_template:
            raise BabelError(f"{self.name} has no chat template. Give plain text.")
        messages = [{**message, "content": _content(message)} for message in chat]
        template, is_answered = self.tokenizer.get_chat_template(), chat[-1]["role"] == "assistant"
        goes_on = is_answered and not closed and not chat[-1].get("tool_calls")
        if closed:
            template = CLOCK.sub(lambda call: repr(CORPUS_DATE.strftime(call["format"])), template)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=not is_answered,
                continue_final_message=goes_on,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise BabelError(f"The chat template of {self.name} says: {reason}") from error

    def tokens(self, source: Prompts) -> Int[Tensor, "batch pos"]:
        """Checked ids, where there is no place for a mask."""
        tokens, mask = self.batch(source)
        if not mask.all():
            raise BabelError("These texts differ in length. Give one, or rows of equal length.")
        return tokens

    def batch(
        self, source: Prompts, mask: Tensor | None = None
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """Checked ids and their mask. Several texts or chats are padded on the left."""
        require_torch_defaults()
        if isinstance(source, str | list | tuple):
            is_one = isinstance(source, str) or is_chat(source)
            rows = [self._tokenise(one) for one in ([source] if is_one else source)]
            ids = pad_sequence(rows or [torch.arange(0)], True, -1, padding_side="left")
            if (ids < 0).any() and mask is not None:
                raise BabelError("Texts are padded here, so give no mask with them.")
            source, mask = (
                ids.where(ids >= 0, self.tokenizer.pad_token_id or 0),
                ids >= 0 if mask is None else mask,
            )
        if not isinstance(source, Tensor) or source.is_floating_point() or source.ndim > 2:
            raise BabelError(NOT_PROMPTS)
        tokens = torch.atleast_2d(source).long()
        if tokens.numel() == 0:
            raise BabelError("There are no tokens. Give at least one.")
        if tokens.shape[1] > self.n_ctx:
            raise self.too_long(f"{tokens.shape[1]:,} tokens")
        if tokens.min() < 0 or tokens.max() >= self.n_vocab:
            raise BabelError(
                f"Token ids must lie from 0 to {self.n_vocab - 1}. Use this model's own tokenizer."
            )
        tokens = tokens.to(self.device)
        return tokens, self.mask(mask, tokens)

    def _tokenise(self, prompt: Any) -> Int[Tensor, "token"]:
        """A string gets a BOS as in `model(string)`, but never two. A chat's template decides."""
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        if not text:
            raise BabelError("The text is empty. Give at least one character.")
        if len(text) > LONGEST_TOKEN * self.n_ctx:
            raise self.too_long(f"{len(text):,} characters")
        ids, bos = self.encode(text), self.tokenizer.bos_token_id
        wants_bos = (
            isinstance(prompt, str) and self.model.cfg.default_prepend_bos and bos is not None
        )
        return F.pad(ids, (1, 0), value=bos) if wants_bos and ids[:1].tolist() != [bos] else ids

    def too_long(self, size: str) -> BabelError:
        return BabelError(
            f"{size} do not fit the model's context of {self.n_ctx:,} tokens. Use shorter pieces."
        )

    def mask(self, mask: Tensor | None, tokens: Tensor) -> Bool[Tensor, "batch pos"]:
        """A checked attention mask: True on real tokens."""
        if mask is None:
            return torch.ones_like(tokens, dtype=torch.bool)
        mask = as_mask(mask).to(tokens.device)
        if mask.shape != tokens.shape or not mask.any(1).all():
            raise BabelError(
                f"The mask must have the tokens' shape, {list(tokens.shape)}, "
                "and mark at least one real token in each row."
            )
        return mask


def _content(message: Mapping[str, Any]) -> str:
    """As a string. Given a list of parts, most templates print the list or fail."""
    match content := message.get("content"):
        case str():
            return content
        case None if message.get("tool_calls"):
            return ""
        case [*parts] if all(isinstance(p, Mapping) and p.get("type") == "text" for p in parts):
            return "".join(_content({"content": part.get("text")}) for part in parts)
    raise BabelError(
        "A message's content must be a string, or a list of {'type': 'text', 'text': ...} parts, "
        f"not {content!r:.60}."
    )


def _readable(data: bytes) -> str:
    text = data.decode(errors="surrogateescape")  # each stray byte becomes U+DC00 plus its value
    return re.sub("[\udc80-\udcff]", lambda stray: f"<0x{ord(stray[0]) - 0xDC00:02X}>", text)


@cache
def _byte_letters() -> dict[str, int]:
    """A byte-level tokenizer, such as GPT-2's, writes each byte as a printable letter."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
