"""One boundary's channels, in the form that tools for sparse autoencoders expect."""

import torch

from babel_lens.codebook import Codebook
from babel_lens.errors import BabelError
from babel_lens.sae.splice import Sae


def as_sae(book: Codebook, boundary: int) -> Sae:
    """AbsTopK keeps signs, and with k at the rank it keeps every latent: a plain linear map."""
    lm, maps = book.lm, book.maps(boundary)
    try:
        from sae_lens import AbsTopKSAE, AbsTopKSAEConfig
        from sae_lens.saes.sae import SAEMetadata
    except ImportError:
        raise BabelError("as_sae needs SAE-Lens: pip install 'sae-lens>=6.57'") from None
    about = SAEMetadata(
        model_name=lm.name,
        hook_name=lm.site(boundary),
        context_size=lm.n_ctx,
        prepend_bos=book.codec.header.prepend_bos,
        codec_hash=book.codec.hash,
    )
    with torch.random.fork_rng(devices=[]):  # it draws weights, which are then replaced
        sae = AbsTopKSAE(AbsTopKSAEConfig(lm.d_model, maps.rank, k=maps.rank, metadata=about))
    # Centring the read map centres the input, so raw and processed weights read alike.
    encoder, decoder = lm.centre(maps.read).T, maps.write.T
    sae.load_state_dict(
        {"W_enc": encoder, "b_enc": torch.zeros(maps.rank), "W_dec": decoder, "b_dec": maps.mean}
    )
    return sae.to(lm.device).eval()
