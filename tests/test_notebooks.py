"""The notebooks run from top to bottom, with small values in place of their parameters."""

from pathlib import Path

import nbformat
import pytest
import torch
import transformers
from conftest import BRIDGE, scramble
from nbclient import NotebookClient
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata

pytestmark = [
    pytest.mark.gpt2,
    pytest.mark.skipif(not BRIDGE, reason="they are written for the default host"),
]

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
SMALL = {
    "splits": {"block": 32, "validation": 2, "holdout": 2},
    "floors": {"tolerance": 0.2, "anchor": 2},  # high floors, for few channels to name
    "mix": {"sampled": 0, "builtin": 0},
    "basis": {"tokens": 1024},
    "refine": {"steps": 0},
    "ranks": {"step": 32, "first_margin": 1, "last_margin": 1},
    "naming": {"tokens": 2048, "gloss_nulls": 99, "push_nulls": 19, "sites": 2},
    "speak": {"channels": 1, "nulls": 19, "sampled_channels": 1},
}
PARAMETERS = f"MODEL, RECIPE, SAE, SAMPLE = 'model', {SMALL}, 'sae', 4"


def save_model(folder):
    """A tiny random model that reads real text."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, tie_word_embeddings=False)
    scramble(transformers.GPT2LMHeadModel(config)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder)


def save_sae(folder):
    torch.manual_seed(0)
    about = SAEMetadata(model_name="gpt2", hook_name="blocks.2.hook_resid_pre", context_size=16)
    sae = TopKSAE(TopKSAEConfig(768, 256, k=16, metadata=about))
    sae.W_enc.data = sae.W_dec.data.T.contiguous()
    sae.save_model(folder)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += f"\n{PARAMETERS}"
    save_model(tmp_path / "model")
    save_sae(tmp_path / "sae")
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert any("application/vnd.plotly.v1+json" in data for data in shown)
