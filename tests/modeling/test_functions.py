"""What is asked of a loss or an advantage function, and what a mistake in one is told."""

import pickle

import pytest
import torch
from model_kit import CPU, random_groups

from rlhf_core.algorithms import orpo
from rlhf_core.algorithms.dry_run import try_preference_loss, try_rl_functions
from rlhf_core.algorithms.objectives import PreferenceObjective
from rlhf_core.algorithms.selection import PREFERENCE_ARGUMENTS, preference_loss
from rlhf_core.config.algorithms import PREFERENCE_LOSSES, RL_ALGORITHMS
from rlhf_core.config.params import DpoSettings
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.errors import RlhfError
from rlhf_core.modeling.networks import NetworkOutput
from rlhf_core.modeling.packing import pack
from rlhf_core.runtime.functions import find_function


@pytest.mark.parametrize("name", [name for name, row in PREFERENCE_LOSSES.items() if not row.unpaired])
def test_each_row_says_what_its_loss_takes(name):
    function, row = preference_loss(None, DpoSettings(loss=name))
    assert row.reference == function.takes("reference_chosen", "reference_rejected")
    assert row.smoothing == function.takes("label_smoothing")
    assert row.chosen_only != function.takes("rejected")
    try_preference_loss(None, DpoSettings(loss=name))


@pytest.mark.parametrize("name", RL_ALGORITHMS)
def test_each_algorithm_passes_the_checks_that_a_users_functions_get(name):
    try_rl_functions(None, PpoSettings(algorithm=name, teacher="org/teacher" if name == "distill" else None))


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        (
            "dpo.loss",
            "lambda chosen, temperature: chosen",
            "asks for `temperature`, but it can be given only: beta.*reference_chosen",
        ),
        ("dpo.loss", "lambda chosen: chosen.mean()", r"the shape \(\), but .* for each pair, here \(3,\)"),
        ("dpo.loss", "lambda chosen: chosen.tolist()", "returned a list"),
        ("dpo.loss", "lambda chosen: chosen.log()", "a value that is NaN"),
        ("dpo.loss", "lambda chosen: (0 * chosen).sqrt()", "a gradient that is NaN"),
        ("dpo.loss", "lambda chosen: chosen.detach()", "has no gradient"),
        ("dpo.loss", "lambda chosen: 1 / 0", r"raised ZeroDivisionError.*own\.py, line 1"),
        ("dpo.loss", "lambda chosen: chosen.sigmoid().add_(1)", "has no gradient.*inplace"),
        ("ppo.advantage", "lambda **given: given['token_rewards']", "raised KeyError"),
        ("dpo.loss", "0; del f", "has no function or class f"),
        ("dpo.loss", "(", r"\(SyntaxError"),
        ("dpo.loss", "3", "has no function or class f"),
        ("ppo.loss", "lambda ratio: ratio.T", r"for each answer, here \(8,\) or for each token, here \(8, 16\)"),
        ("ppo.loss", "lambda advantages: advantages", "has no gradient"),
        ("ppo.advantage", "lambda values: values", "asks for `values`"),
        ("ppo.advantage", "lambda rewards, group_size: rewards.view(-1, group_size)", r"the shape \(2, 4\)"),
        ("ppo.advantage", "lambda rewards: rewards / 0", "a value that is NaN or infinite"),
    ],
)
def test_a_mistake_names_the_setting_and_the_function(tmp_path, key, code, message):
    (tmp_path / "own.py").write_text(f"f = {code}")
    with pytest.raises(RlhfError, match=rf"{key} function own\.py:f .*{message}"):
        if key == "dpo.loss":
            try_preference_loss(tmp_path, DpoSettings(loss="own.py:f"))
        else:
            try_rl_functions(tmp_path, PpoSettings(algorithm="grpo", **{key.removeprefix("ppo."): "own.py:f"}))


def test_padding_may_hold_anything(tmp_path):
    (tmp_path / "own.py").write_text(
        "f = lambda ratio, mask: ratio / mask\ng = lambda token_rewards, mask: token_rewards / mask"
    )
    try_rl_functions(tmp_path, PpoSettings(loss="own.py:f", advantage="own.py:g"))


def test_a_function_runs_where_its_file_is_not(tmp_path):
    (tmp_path / "own.py").write_bytes("\ufeff# é\r\ndef f(x):\r\n    return 2 * x\r\n".encode())
    sent = pickle.dumps(find_function(tmp_path, "function", "own.py:f"))
    (tmp_path / "own.py").unlink()
    assert pickle.loads(sent.replace(b"2 * x", b"3 * x"))(x=2, unused=0) == 6


def test_orpo_stays_finite_for_an_answer_that_is_certain_or_hopeless():
    log_probs = torch.tensor([0.0, -1e4], requires_grad=True)
    loss = orpo.loss(log_probs, log_probs.flip(0), torch.ones(2), torch.ones(2), 0.1).sum()
    assert loss.isfinite() and torch.autograd.grad(loss, log_probs)[0].isfinite().all()


def test_a_loss_may_change_its_arguments_in_place(tmp_path):
    def result(name):
        dpo, log_probs = DpoSettings(loss=f"own.py:{name}", nll_coef=1), torch.linspace(-3, -1, 5, requires_grad=True)
        objective = PreferenceObjective(*preference_loss(tmp_path, dpo), dpo, pairs=1, chosen_tokens=2)
        loss, shares = objective(NetworkOutput(log_probs), pack(random_groups((2, 2, 3)), CPU), {})
        return shares, torch.autograd.grad(loss, log_probs)

    (tmp_path / "own.py").write_text(
        "f = lambda chosen, rejected: rejected - chosen / 9\ng = lambda chosen, rejected: rejected - chosen.div_(9)"
    )
    torch.testing.assert_close(result("g"), result("f"))


def test_the_trial_leaves_no_state_behind_and_gives_rewards_that_a_success_rate_could_be(tmp_path):
    code = "seen = []\ndef f(rewards):\n    seen.append(1)\n    return len(seen) / (rewards * (1 - rewards)).sqrt()"
    (tmp_path / "own.py").write_text(code)
    try_rl_functions(tmp_path, PpoSettings(advantage="own.py:f"))
    assert find_function(tmp_path, "function", "own.py:f")(rewards=torch.tensor(0.5)) == 2


def test_a_preference_loss_can_have_every_argument_that_is_listed(tmp_path):
    (tmp_path / "own.py").write_text(f"f = lambda {', '.join(PREFERENCE_ARGUMENTS)}: chosen")
    try_preference_loss(tmp_path, DpoSettings(loss="own.py:f"))
