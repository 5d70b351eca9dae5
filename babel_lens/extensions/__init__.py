"""Add your own tests to the battery, and four that are written that way."""

from babel_lens.extensions.alignment import VocabularyAlignment
from babel_lens.extensions.interface import Bench, Finding, Findings, run
from babel_lens.extensions.latents import NearestLatents
from babel_lens.extensions.offsets import MeanOffset
from babel_lens.extensions.probes import Examples, Probe

__all__ = [
    "Bench",
    "Examples",
    "Finding",
    "Findings",
    "MeanOffset",
    "NearestLatents",
    "Probe",
    "VocabularyAlignment",
    "run",
]
