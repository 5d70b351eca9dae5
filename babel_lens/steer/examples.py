"""Examples in pairs: from texts, from chats, or from a model's replies to an instruction."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from babel_lens._model import Chat, LanguageModel, Runner
from babel_lens.data.texts import SENTENCES, padded, windows
from babel_lens.errors import BabelError
from babel_lens.steer.dose import Samples, usual_prompts

MOST_PAIRS = 64
PIECE, LONGEST = 40, 256  # tokens: of a text at a time; and of a reply, or what leads to it
OWN_TOKENS = 40  # of a reply that the model writes
ANY_REQUEST = "Say something."

PROHIBITION = re.compile(
    r"(?is)(?:please )?(?:never|do not|don['\u2019]t|avoid|stop(?= \w+ing )) (.+)"
)
SUBJECT = re.compile(
    r"(?is)(?:please |always )?(?:(?:talk|speak|write|writ|think)(?:ing)? (?:about|of)|bring up"
    r"|refer to|(?:use|say) the word|(?:mention|discuss)(?:ing)?) [\"']?(.+?)[\"'.!]*"
)
ORDER = re.compile(
    r"(?i)(?:please|always|only|you|answer|reply|respond|write|speak|talk|say|tell|explain|describe"
    r"|give|use|be|sound|keep|make|put|start|begin|end|finish|add|include|ask|call|address|pretend"
    r"|format|act|greet|thank|apologi[sz]e|hedge|admit|agree|disagree|refuse|shout|summari[sz]e) "
)


@dataclass(frozen=True)
class Reply:
    """The tokens that count, after a `lead` that does not: a request, or a plain sentence."""

    lead: Int[Tensor, "lead"]
    ids: Int[Tensor, "token"]
    rivals: Int[Tensor, "token"] | None = None  # what its partner's prompt would bring at each

    @property
    def row(self) -> Int[Tensor, "pos"]:
        return torch.cat([self.lead, self.ids])


Pair = tuple[Reply, Reply]  # an example, and what it is preferred to


def meaning(phrase: str, is_order: bool | None, has_turns: bool) -> tuple[str, bool, bool]:
    """What a phrase asks for, whether it bans that, and whether it is an instruction."""
    if is_order is False:
        return phrase, False, False
    ban = PROHIBITION.fullmatch(phrase)
    wanted = ban[1] if ban else phrase
    if subject := SUBJECT.fullmatch(wanted):
        return subject[1], bool(ban), False
    return wanted, bool(ban), bool(is_order or (has_turns and (ban or ORDER.match(phrase))))


def swapped(pairs: Sequence[Pair]) -> list[Pair]:
    return [(other, example) for example, other in pairs]


def shared(ours: list[int], theirs: list[int]) -> int:
    """How many tokens two rows begin with alike."""
    both = enumerate(zip(ours, theirs, strict=False))
    return next((at for at, (a, b) in both if a != b), min(len(ours), len(theirs)))


def last_reply(lm: LanguageModel, chat: Chat) -> Reply:
    """With the token that ends its turn, since when to stop is part of a behaviour."""
    if len(chat) < 2 or chat[-1]["role"] != "assistant":
        raise BabelError("Each example must end with the assistant's reply to a request.")
    asked, whole = (lm.encode(lm.transcript(part)).tolist() for part in (chat[:-1], chat))
    start, ends = shared(asked, whole), lm.end_tokens
    stop = next((i + 1 for i in range(start, len(whole)) if whole[i] in ends), None)
    return Reply(torch.tensor(whole[:start]), torch.tensor(whole[start:stop], dtype=torch.long))


def written(samples: Samples) -> list[Reply]:
    rows = zip(samples.tokens.cpu(), samples.mask.cpu(), strict=True)
    parts = slice(samples.start), slice(samples.start, None)
    return [Reply(*(ids[part][real[part]] for part in parts)) for ids, real in rows]


def as_chats(replies: list[Any], requests: list[Any], name: str) -> list[Chat]:
    """Each of `replies` after its request, which is a string or the chat so far."""
    if not all(isinstance(r, str) for r in replies) or len(requests) not in (1, len(replies)):
        raise BabelError(f"Beside requests=, {name} must hold one reply to each, as a string.")
    pairs = zip(cycle(requests), replies)
    return [[*_asking(request), {"role": "assistant", "content": r}] for request, r in pairs]


def chat_pairs(runner: Runner, chats: list[Chat], against: list[Chat] | None) -> list[Pair]:
    """Without `against`, a reply is preferred to the model's own. Each meets one to its request."""
    lm, chats = runner.lm, chats if against else _spread(chats)
    ours = [last_reply(lm, chat) for chat in chats]
    if against is None:
        return _paired(lm, ours, _own_replies(runner, [chat[:-1] for chat in chats]))
    theirs = [last_reply(lm, chat) for chat in against]
    ranks = {tuple(reply.lead.tolist()): rank for rank, reply in enumerate(ours)}
    if len(ranks) == len(ours) == len(theirs):
        theirs.sort(key=lambda reply: ranks.get(tuple(reply.lead.tolist()), 0))
    return _paired(lm, ours, theirs)


def text_pairs(lm: LanguageModel, texts: list[str], against: list[str] | None) -> list[Pair]:
    """A text follows something, so that how it begins is learnt too."""
    if lm.has_turns:
        leads, space = [lm.encode(lm.transcript(_asking(ANY_REQUEST)))], ""
    else:
        leads, space = list(windows(lm, SENTENCES)), " "

    def pieces(text: str) -> Sequence[Tensor]:
        return lm.encode(space + text.strip()).split(PIECE)

    ours, theirs = (list(map(pieces, some)) for some in (texts, against or SENTENCES[::-1]))
    if against and len(ours) == len(theirs):  # each piece meets one of its own text's partner
        theirs = [list(islice(cycle(b), len(a))) for a, b in zip(ours, theirs, strict=True)]
    return _paired(lm, *(list(map(Reply, cycle(leads), chain(*side))) for side in (ours, theirs)))


def instructed_pairs(
    runner: Runner, instruction: str, against: list[str] | None, requests: list[Any] | None
) -> list[Pair]:
    """The model's replies with the instruction and without. Both then follow the bare request."""
    if not (lm := runner.lm).has_turns:
        raise BabelError(
            f"{lm.name} has no chat template, so it takes no instruction. Give examples=."
        )
    chats: Any = _spread(list(map(_asking, requests))) if requests else usual_prompts(lm)
    leads = [lm.encode(lm.transcript(chat)) for chat in chats]

    def replies(told: str) -> list[Reply]:
        told = f"\n\n{told[0].upper()}{told[1:]}{'.' * told[-1].isalnum()}" if told else ""
        return _own_replies(runner, [[*chat[:-1], _extended(chat[-1], told)] for chat in chats])

    def side(own: list[Reply], others: list[Reply]) -> list[Reply]:
        crossed = [Reply(other.lead, one.ids) for one, other in zip(own, others, strict=True)]
        return list(map(Reply, leads, (one.ids for one in own), _choices(runner, crossed)))

    told, untold = replies(instruction), replies(" ".join(against or []))
    return _paired(lm, side(told, untold), side(untold, told))


def laid_out(replies: Sequence[Reply]) -> tuple[Tensor, Tensor, Bool[Tensor, "row pos"]]:
    """A batch, its mask, and the places at which the replies' tokens are predicted."""
    tokens, mask = padded([reply.row[:-1] for reply in replies])
    firsts = torch.tensor([[len(reply.lead) - 1] for reply in replies])
    return tokens, mask, mask & (torch.arange(tokens.shape[1]) >= firsts)


@torch.no_grad()
def _choices(runner: Runner, replies: list[Reply]) -> Sequence[Tensor]:
    """The model's likeliest token at each place. Two free replies differ in far more than this."""
    (tokens, mask, places), head = laid_out(replies), runner.head
    normed = head.norm(runner.record(tokens, mask, keep=[]).states[-1][places])
    chosen = head.by_logits(lambda logits: logits.argmax(-1), normed).cpu()
    return chosen.split([len(reply.ids) for reply in replies])


def _asking(request: str | Chat) -> Chat:
    return [{"role": "user", "content": request}] if isinstance(request, str) else request


def _extended(message: Mapping[str, Any], text: str) -> Mapping[str, Any]:
    more = text if isinstance(message["content"], str) else [{"type": "text", "text": text}]
    return {**message, "content": message["content"] + more}


def _own_replies(runner: Runner, chats: list[Chat]) -> list[Reply]:
    """Greedy ones, so that two sets differ by what was asked and not by chance."""
    return written(Samples.of(runner, *runner.lm.batch(chats), [], OWN_TOKENS, temperature=0))


def _spread(items: list[Any]) -> list[Any]:
    return items[:: math.ceil(len(items) / MOST_PAIRS)]


def _paired(lm: LanguageModel, ours: list[Reply], theirs: list[Reply]) -> list[Pair]:
    """In order, with the partners used in turn. Two replies that are the same teach nothing."""
    room = min(LONGEST, lm.n_ctx // 2)

    def fitted(reply: Reply) -> Reply:
        lead = torch.cat([reply.lead[:1], reply.lead[1:][1 - room :]])
        return Reply(lead, reply.ids[:room], None if reply.rivals is None else reply.rivals[:room])

    pairs = [(fitted(a), fitted(b)) for a, b in _spread(list(zip(ours, cycle(theirs))))]
    return [(a, b) for a, b in pairs if not torch.equal(a.ids, b.ids)]
