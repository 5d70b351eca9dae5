"""Earlier names, until their callers have moved."""

from babel_lens.lexicon.evidence import LISTS, mechanical_label, paper_verdict
from babel_lens.naming import battery, procedure
from babel_lens.naming.descriptions import CHUNK, Sample
from babel_lens.naming.descriptions import DescriptionTest as GlossTest

__all__ = ["CHUNK", "LISTS", "GlossTest", "Sample", "mechanical_label"]
GlossTest.glosses = GlossTest.descriptions
procedure.Texts = procedure.NamingText
procedure.NamingText.gloss_test = procedure.NamingText.description_test
battery.paper_verdict = paper_verdict
