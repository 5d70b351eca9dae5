"""Making a concept from a phrase, or from examples."""

import textwrap
import warnings

import torch

from babel_lens.bound.codec import Lens
from babel_lens.concepts.ascent import ascend
from babel_lens.concepts.concept import Concept
from babel_lens.concepts.subject import Subject
from babel_lens.concepts.target import example_target, phrase_target
from babel_lens.errors import BabelError
from babel_lens.host import Host, Model, Runner
from babel_lens.inputs.texts import Texts, checked

DEPTH = 1 / 2  # later, a push acts like a bias on the logits, and the text repeats its tokens


@torch.inference_mode(False)
def concept(
    source: Lens | Model,
    phrase: str | None = None,
    *,
    examples: Texts | None = None,
    against: Texts | None = None,
    boundary: int | None = None,
) -> Concept:
    """The push that makes a model talk about a `phrase`, or write like some `examples`.

    `source` is a lens or a bare model. `against` holds phrases to tell the phrase from, or texts to
    tell the examples from. Beside examples, a phrase is only the concept's name. The `boundary` is
    by default halfway through the model.
    """
    subject = Subject(source)
    host = subject.host
    if not isinstance(phrase, str) and (phrase is not None or examples is None):
        raise BabelError("Give a phrase, such as 'weddings', or a list of texts as examples=.")
    phrase = None if phrase is None else checked(phrase, "the phrase")[0].strip()
    others = None if against is None else checked(against, "against")
    boundary = host.boundary(round(DEPTH * host.n_layers) if boundary is None else boundary)
    runner = Runner(host.model)
    runner.require_stepwise()
    if examples is not None:
        texts = checked(examples, "examples")
        name = phrase or f"like: {textwrap.shorten(texts[0], 40, placeholder='...')}"
        target = example_target(runner, texts, others)
    else:
        assert phrase is not None
        name, target = phrase, phrase_target(runner, phrase, others)
        _check_spelling(host, phrase)
    if not len(target.ids):
        raise BabelError(
            f"{name!r} moves nothing: the model expects the same tokens with it as without. Give a "
            "more specific phrase, or examples that differ from those of against=."
        )
    return Concept(
        source, name, boundary, ascend(runner, boundary, target, subject.fisher(boundary))
    )


def _check_spelling(host: Host, phrase: str) -> None:
    """A tokenizer breaks text of a script that its model has seldom seen into single letters."""
    foreign = [c for c in phrase if not c.isascii()]
    if 2 * len(foreign) > len(phrase) and len(host.encode(phrase)) > 0.75 * len(phrase):
        warnings.warn(
            f"{host.name} has no words for {phrase!r}, so the push is likely to bring its script "
            "and not its meaning. To steer by the meaning, give the phrase in English.",
            stacklevel=4,
        )
