"""States are computed once, within their limits, and never outlast a change of the model."""

from unittest import mock

import pytest
import torch
from conftest import D, state_under, tiny_model, toy_text

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.passages import states
from babel_lens.passages.states import default_text, states_of

TEXT = toy_text(0, 200).split("\n")
ONE = 2 * D * 220  # bytes, for one boundary of that text


@pytest.fixture(autouse=True)
def cache(tmp_path):
    with (
        mock.patch.object(states, "default_text", return_value=TEXT),
        mock.patch("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path),
    ):
        yield tmp_path / "babel-lens/states"


def passes(model, boundary, text=None):
    """How many passes over the whole text a call takes. Its states must be the model's own."""
    runner = Runner(model)
    with mock.patch.object(states, "_computed", wraps=states._computed) as computed:
        found = states_of(runner, boundary, text)
    own = [runner.lm.centre(state_under(model, row[None], boundary)[0, 1:]) for row in found.rows]
    assert torch.allclose(found[list(range(len(found.units)))], torch.cat(own), 2e-3, 1e-3)
    return sum(len(call.args[1]) > 1 for call in computed.call_args_list)


def test_one_pass_serves_every_boundary_and_the_next_process():
    model = tiny_model()
    assert [passes(model, 1), passes(model, 3), passes(tiny_model(), 0)] == [1, 0, 0]
    assert passes(tiny_model(seed=1), 1) == 1


def test_a_users_text_is_kept_in_memory_alone(cache):
    model, text = tiny_model(), ["w1 w2 w3", "w4 " * 100]
    assert [passes(model, 1, text), passes(model, 2, text)] == [1, 0]
    assert passes(model, 2, ["w1 w2 w5", "w6"]) == 1
    assert not list(cache.glob("*"))


def test_a_change_of_the_model_is_followed():
    model = tiny_model()
    passes(model, 2)
    model.W_E.data[50, 0] += 1
    assert passes(model, 2) == 1
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)]):
        assert passes(model, 2) == 1
    assert passes(model, 2) == 0


def test_a_file_is_not_trusted_for_its_name(cache):
    with mock.patch.object(states, "job_key", return_value="the same weights"):
        assert [passes(tiny_model(), 2), passes(tiny_model(seed=1), 2)] == [1, 1]
        for file in cache.iterdir():
            file.write_bytes(file.read_bytes()[:-100])
        assert passes(tiny_model(seed=1), 2) == 1


def test_only_the_nearest_boundaries_are_kept_when_memory_is_short():
    model = tiny_model()
    with mock.patch.object(states, "MEMORY", 2 * ONE):
        assert [passes(model, b, TEXT) for b in (3, 2, 0, 1, 3)] == [1, 0, 1, 0, 1]
        for too_long in (TEXT * 3, "w1 " * 10**7):
            with pytest.raises(bl.BabelError, match="at most 440 tokens"):
                states_of(Runner(model), 1, too_long)


def test_the_oldest_files_make_room(cache):
    with mock.patch.object(states, "DISK", 6 * ONE):
        assert [passes(tiny_model(seed=seed), 1) for seed in (0, 1, 1)] == [1, 1, 0]
    assert sum(file.stat().st_size for file in cache.iterdir()) <= 6 * ONE


def test_a_cache_that_cannot_be_written_costs_only_time():
    with mock.patch.object(states, "_folder", side_effect=PermissionError):
        assert passes(tiny_model(), 1) == 1


def test_a_chat_model_adds_its_own_chats():
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    with mock.patch.object(states, "own_chats", return_value=[chat]):
        assert default_text(mock.Mock(has_turns=True))[-1] == chat
        assert chat not in default_text(mock.Mock(has_turns=False))
