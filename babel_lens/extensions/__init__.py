"""Add your own tests to the battery, and four that are written that way."""

from babel_lens.extensions.directions import MeanOffset, NearestLatents, VocabularyAlignment
from babel_lens.extensions.interface import Bench, run
from babel_lens.extensions.probes import Examples, Probe
from babel_lens.findings import Finding, Findings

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
