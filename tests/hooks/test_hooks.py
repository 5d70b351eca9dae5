import pytest
import torch
from conftest import LAYERS, D, left_padded, random_tokens, state_under, tiny_model
from hypothesis import given
from hypothesis import strategies as st

import babel_lens as bl

TOKENS = random_tokens()


def centred(x):
    return x - x.mean(-1, keepdim=True)


def vectors(*shape, seed=0):
    return centred(torch.randn(*shape, D, generator=torch.Generator().manual_seed(seed)))


def moved(model, hooks, tokens=TOKENS, boundary=1, **options):
    edited, clean = (state_under(model, tokens, boundary, h, **options) for h in (hooks, []))
    return edited - clean


@pytest.mark.parametrize("shape", [(), (3, 1), (1, 12), (3, 12)])
def test_add_adds(model, shape):
    vector = vectors(*shape)
    assert torch.allclose(
        moved(model, bl.hooks.add(model, 1, vector)), vector.expand(3, 12, D), atol=1e-5
    )


def test_keep_and_ablate_split_the_state(model):
    directions, mean = vectors(5), vectors(seed=1)
    clean = centred(state_under(model, TOKENS, 1)) - mean
    kept, ablated = (
        centred(state_under(model, TOKENS, 1, make(model, 1, directions, mean=mean))) - mean
        for make in (bl.hooks.keep, bl.hooks.ablate)
    )
    assert (ablated @ directions.T).abs().max() < 1e-4 < (clean @ directions.T).abs().mean()
    assert torch.allclose(kept + ablated, clean, atol=1e-5)
    twice = bl.hooks.ablate(model, 1, directions.repeat(2, 1), mean=mean)
    assert torch.allclose(centred(state_under(model, TOKENS, 1, twice)) - mean, ablated, atol=1e-5)


def test_replace_substitutes_the_centred_state(model):
    hooks = bl.hooks.replace(model, 1, lambda state: state.mul_(2))
    assert torch.allclose(moved(model, hooks), centred(state_under(model, TOKENS, 1)), atol=1e-5)


def test_noise_has_the_length_asked_for_and_a_direction_per_token(model):
    lengths = torch.rand(3, 12) + 0.5
    change = moved(model, bl.hooks.noise(model, 1, lengths))
    assert torch.allclose(change.norm(dim=-1), lengths, atol=1e-5)
    assert torch.linalg.matrix_rank(change.flatten(0, 1)) == D
    assert torch.equal(change, moved(model, bl.hooks.noise(model, 1, lengths)))
    assert not torch.allclose(change, moved(model, bl.hooks.noise(model, 1, lengths, seed=9)))


@pytest.mark.parametrize(
    ("positions", "short", "long"),
    [
        (None, [0, 1, 2], [0, 1, 2, 3, 4]),
        (0, [0], [0]),
        (-1, [2], [4]),
        ([1, -2, 4], [1], [1, 3, 4]),
        (slice(1, None, 2), [1], [1, 3]),
        (slice(-4, -1), [0, 1], [1, 2, 3]),
        (torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 0, 1]]).bool(), [0], [4]),
        ("prompt", [0, 1, 2], [0, 1, 2, 3, 4]),
        ("generated", [], []),
    ],
)
def test_positions_count_real_tokens_and_spare_padding(model, positions, short, long):
    tokens, mask = left_padded([TOKENS[0, :3], TOKENS[1, :5]])
    hooks = bl.hooks.add(model, 1, vectors(), positions=positions, mask=mask)
    edited = moved(model, hooks, tokens, attention_mask=mask).norm(dim=-1) > 0
    assert [row.nonzero()[:, 0].tolist() for row in edited] == [[2 + p for p in short], long]


def test_tensors_are_laid_out_like_the_padded_batch(model):
    tokens, mask = left_padded([TOKENS[0, :3], TOKENS[1, :5]])
    lengths = torch.arange(1.0, 11).view(2, 5)
    unit = vectors() / vectors().norm()
    for hooks, expected in [
        (bl.hooks.add(model, 1, lengths[..., None] * unit, mask=mask), lengths),
        (bl.hooks.noise(model, 1, lengths, mask=mask), lengths),
        (bl.hooks.noise(model, 1, lengths[:, :1], mask=mask), lengths[:, :1]),
    ]:
        change = moved(model, hooks, tokens, attention_mask=mask).norm(dim=-1)
        assert torch.allclose(change, expected * mask, atol=1e-4)


def test_the_meter_and_a_gloss_lend_their_masks(lens):
    model, (tokens, mask) = lens.model, left_padded([TOKENS[0, :3], TOKENS[1, :5]])
    meter = bl.Meter(model, tokens, mask=mask)
    told, untold = (bl.hooks.add(model, 1, vectors(), positions=1, mask=m) for m in (mask, None))
    assert torch.equal(meter.kl(told).per_token, meter.kl(untold).per_token)
    with pytest.raises(bl.BabelError, match="mask is wrong"):
        bl.Meter(model, tokens).kl(told)
    written, substituted = (
        moved(model, hooks, tokens, attention_mask=mask)
        for hooks in (
            lens.write(lens.read(tokens, 1, mask=mask)),
            lens.substitute(1, mask=mask, full=False),
        )
    )
    assert torch.allclose(written, substituted, atol=1e-4)


def test_directions_can_be_trained(model):
    directions = vectors(2).requires_grad_()
    hooks = bl.hooks.ablate(model, 1, directions)
    for _ in range(2):
        loss = model.run_with_hooks(TOKENS, fwd_hooks=hooks).square().sum()
        assert torch.autograd.grad(loss, directions)[0].norm() > 0


def test_hooks_can_be_reused_even_on_one_token(model):
    hooks = bl.hooks.add(model, 1, vectors(), positions=0)
    for tokens in (TOKENS, TOKENS[:1, :1], TOKENS[:2, :1], TOKENS[:1, :7]):
        edited = moved(model, hooks, tokens).norm(dim=-1) > 0
        assert edited[:, 0].all() and not edited[:, 1:].any()


def test_hooks_are_pure_and_let_gradients_through(lens):
    model, vector, seen = lens.model, vectors().requires_grad_(), []
    before = model(TOKENS)
    look = [("blocks.1.hook_resid_pre", lambda x, hook: seen.append((x, x.clone())))]
    hooks = (
        look
        + bl.hooks.add(model, 1, vector)
        + lens.substitute(1, full=False)
        + bl.hooks.keep(model, 2, vectors(9))
    )
    (gradient,) = torch.autograd.grad(model.run_with_hooks(TOKENS, fwd_hooks=hooks).sum(), vector)
    assert gradient.norm() > 0
    assert torch.equal(*seen[0])
    assert torch.equal(model(TOKENS), before)


def test_hooks_keep_a_half_precision_stream(folder):
    model = tiny_model().to(torch.bfloat16)
    lens = bl.BabelLens.from_pretrained(model, folder)
    hooks = (
        lens.substitute(1, full=False) + lens.steer("b1.0", to=2) + bl.hooks.noise(model, 1, 1.0)
    )
    assert state_under(model, TOKENS, 1, hooks).dtype == torch.bfloat16


@given(
    st.lists(
        st.tuples(st.integers(0, LAYERS), st.integers(0, 99), st.integers(-12, 11)),
        min_size=1,
        max_size=4,
    )
)
def test_joined_lists_equal_nested_contexts_and_undo_each_other(model, edits):
    lists = [bl.hooks.add(model, b, vectors(seed=seed), positions=p) for b, seed, p in edits]
    undo = [
        hook
        for b, seed, p in edits
        for hook in bl.hooks.add(model, b, -vectors(seed=seed), positions=p)
    ]
    joined = [hook for hooks in lists for hook in hooks]
    with model.hooks(fwd_hooks=lists[0]):
        nested = model.run_with_hooks(TOKENS, fwd_hooks=joined[1:])
    assert torch.equal(model.run_with_hooks(TOKENS, fwd_hooks=joined), nested)
    assert not torch.allclose(nested, model(TOKENS), atol=1e-3)
    assert torch.allclose(
        model.run_with_hooks(TOKENS, fwd_hooks=joined + undo), model(TOKENS), atol=1e-4
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: bl.hooks.add(m, LAYERS + 1, vectors()), "from 0 to 3"),
        (lambda m: bl.hooks.add(m, -1, vectors()), "from 0 to 3"),
        (lambda m: bl.hooks.add(m, 1, torch.ones(D + 1)), "width"),
        (lambda m: bl.hooks.add(m, 1, vectors() * torch.nan), "NaN"),
        (lambda m: bl.hooks.add(m, 1, vectors(2, 12)), "made for 2 rows"),
        (lambda m: bl.hooks.add(m, 1, vectors(), positions="last"), "Cannot select"),
        (lambda m: bl.hooks.add(m, 1, vectors(), positions="generated"), "Pass mask="),
        (lambda m: bl.hooks.add(m, 1, vectors(), mask=torch.ones(2, 12)), "mask is"),
        (lambda m: bl.hooks.add(m, 1, vectors(), positions=50), "select no token"),
        (lambda m: bl.hooks.add(m, 1, vectors(), positions={1, 2}), "Cannot select"),
        (lambda m: bl.hooks.add(m, 1, vectors().numpy()), "must be a torch.Tensor"),
        (lambda m: bl.hooks.replace(m, 1, lambda state: state[:1]), "must return"),
        (lambda m: bl.hooks.noise(m, 1, -1.0), "not negative"),
        (lambda m: bl.hooks.noise(torch.nn.Linear(2, 2), 1, 1.0), "TransformerLens model"),
    ],
)
def test_mistakes_are_explained(model, make, message):
    with pytest.raises(bl.BabelError, match=message):
        bl.Meter(model, TOKENS).kl(make(model))
