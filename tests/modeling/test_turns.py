"""The built-in sampler's turns, against the model's own forward pass."""

import random

import pytest
import torch
from model_kit import plain_log_probs, tiny_model

from rlhf_core.modeling.episode_decoding import BuiltinTurns
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy
from rlhf_core.trajectories import SamplingOptions, TurnRequest

CPU = torch.device("cpu")
PROMPT, OBSERVATION = list(range(5, 25)), list(range(100, 200))


def play(policy, episodes, chance):
    """Two turns of each episode, which join at random moments. Returns each one's tokens and log-probs."""
    writer = BuiltinTurns(policy, SamplingOptions(99, 1.0, []), CPU)
    waiting, played = list(episodes), {episode: (list(PROMPT), []) for episode in episodes}
    while waiting or writer.is_busy:
        for episode in [episode for episode in waiting if chance.random() < 0.4]:
            waiting.remove(episode)
            writer.add(TurnRequest(episode, list(played[episode][0]), 6, episode))
        for episode, turn in writer.step().items():
            tokens, log_probs = played[episode]
            tokens += turn.tokens.tolist() + ([] if log_probs else OBSERVATION)
            waiting += [] if log_probs else [episode]
            log_probs += turn.log_probs.tolist()
    return played


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "mixtral", "gemma2", "mamba"])
def test_turns_match_the_model_and_do_not_depend_on_the_others(architecture):
    policy = Policy(tiny_model(architecture))
    choose_layout(policy, CPU, torch.float32)
    together = play(policy, [0, 1, 2, 17], random.Random(0))
    assert play(policy, [17], random.Random(1))[17] == together[17]
    tokens, log_probs = together[17]
    expected = plain_log_probs(tiny_model(architecture), PROMPT, tokens[len(PROMPT) :]).detach()
    torch.testing.assert_close(torch.tensor(log_probs), torch.cat([expected[:6], expected[-6:]]), atol=1e-4, rtol=0)


def test_no_token_is_read_twice():
    policy, read = Policy(tiny_model()), []
    choose_layout(policy, CPU, torch.float32)
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].shape))
    play(policy, [0, 1], random.Random(0))
    assert sorted(tokens for rows, tokens in read if rows == 1) == [len(PROMPT), *[1 + len(OBSERVATION)] * 2]
