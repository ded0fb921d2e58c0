import signal
import threading
import time
from email.utils import formatdate

import numpy as np
import pytest
from reward_kit import episodes, serving

from rlhf_core.config.cluster import Cluster
from rlhf_core.config.reward_kinds import reward_kind_of
from rlhf_core.errors import RunError
from rlhf_core.rewards import endpoint, server_errors
from rlhf_core.rewards.external import open_reward
from rlhf_core.rewards.service import RewardService
from rlhf_core.rewards.totals import RewardPart, weighted_sum, with_neutral_scores
from rlhf_core.runtime.threads import in_background

EPISODES = episodes(" 4", " 7", answer="#### 4")
GOOD = (200, '{"rewards": [0.5, -1]}')


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("org/model", "model"),
        ("a/b.py:f", "function"),
        ("a.b:f", "function"),
        ("judges/helpful.yaml", "judge"),
        ("http://127.0.0.1:80/a.yaml", "service"),
    ],
)
def test_kinds_of_source(source, kind):
    assert reward_kind_of(source) == kind


def test_a_reward_that_does_not_apply_adds_nothing_and_an_unknown_one_leaves_the_answer_unscored():
    functions = [RewardPart(2, [1, None, None], True), RewardPart(1, [5, 5, None], True), RewardPart(0, [None, 1, 1])]
    np.testing.assert_equal(weighted_sum(functions), [7, 5, np.nan])
    np.testing.assert_equal(weighted_sum([*functions, RewardPart(1, [None, 3, 3])]), [np.nan, 8, 3])


def test_an_unscored_answer_learns_from_the_mean_of_its_group_or_batch():
    scores = np.array([2, np.nan, 4, np.nan, np.nan, np.nan, 6, 6, 7])
    assert with_neutral_scores(scores, 3).tolist() == [2, 3, 4, 5, 5, 5, 6, 6, 7]
    assert not with_neutral_scores(scores[3:6], 1).any()


@pytest.fixture
def service(monkeypatch):
    """Give it its replies, each a status and a body, or None for silence."""
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0)
    replies, requests, over = [], [], threading.Event()

    def respond(request, body):
        requests.append((request.headers["Authorization"], body, time.monotonic()))
        return replies.pop(0) or (over.wait(30) and GOOD)

    def make(*given, retries, wait_seconds=0, warn=print):
        replies.extend(given)
        return RewardService(f"{url}/?key=private", 1, retries, warn, wait_seconds), requests

    with serving(respond) as url:
        yield make
        over.set()


def test_a_service_is_retried_until_it_answers_well(service, monkeypatch):
    monkeypatch.setenv("RLHF_REWARD_TOKEN", "secret")
    bad = [(503, ""), None, (200, '{"rewards": [NaN, 1]}'), (200, '{"rewards": [1]}'), (200, "<html>")]
    reward, requests = service(*bad, GOOD, retries=5)
    assert reward(EPISODES) == [0.5, -1]
    assert len(requests) == 6 and requests[0][0] == "Bearer secret"
    assert requests[0][1]["completions"] == [" 4", " 7"] and requests[0][1]["fields"][0] == {"answer": "#### 4"}


def test_a_service_is_left_alone_for_as_long_as_it_asks(service):
    reward, requests = service((429, "", {"Retry-After": "0.3"}), GOOD, retries=1)
    assert reward(EPISODES) == [0.5, -1] and requests[1][2] - requests[0][2] >= 0.3
    assert server_errors.retry_after(formatdate(time.time() + 900, usegmt=True)) == pytest.approx(900, abs=60)
    assert server_errors.retry_after("soon") == 0


@pytest.mark.parametrize(
    ("reply", "tries", "message"),
    [
        ((200, '{"rewards": [null, 1]}'), 3, "None for answer 0.*last of 3"),
        ((401, ""), 1, "status 401. Check RLHF_REWARD_TOKEN"),
        ((403, "No access for key private."), 1, "status 403 .*No access for key"),
        ((500, '{"detail": "The disk is full."}'), 3, "The disk is full.*longer than reward_wait_seconds"),
        ((503, "", {"Retry-After": "86400"}), 1, "a wait of 86400 seconds"),
    ],
)
def test_a_service_that_stays_bad_stops_the_run(service, reply, tries, message):
    reward, requests = service(*[reply] * 3, retries=2)
    with pytest.raises(RunError, match=message) as raised:
        reward(EPISODES)
    assert len(requests) == tries and "private" not in str(raised.value)


def test_an_outage_is_waited_out_and_the_user_is_told(service, monkeypatch):
    monkeypatch.setattr(endpoint, "LONGEST_PAUSE_SECONDS", 0.01)
    warnings = []
    outage = [(503, "Restarting."), (502, ""), (429, ""), (500, "")] * 2
    reward, _ = service(*outage, GOOD, retries=0, wait_seconds=60, warn=warnings.append)
    assert reward(EPISODES) == [0.5, -1]
    assert len(warnings) == 1 and "Restarting." in warnings[0] and "reward_wait_seconds (60)" in warnings[0]


def test_a_lost_connection_is_waited_for_only_if_the_server_has_ever_answered(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0.01)
    is_up = iter([False, False, True, False, False, False, False, True])
    with serving(lambda *_: GOOD if next(is_up) else None) as url:
        reward = RewardService(url, 5, 1, print, wait_seconds=60)
        with pytest.raises(RunError, match=r"could not be reached.*last of 2 tries"):
            reward(EPISODES)
        assert reward(EPISODES) == reward(EPISODES) == [0.5, -1]


def test_a_stage_waits_for_a_server_that_is_lost_after_its_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0.01)
    is_up = iter([False, False, False, True])
    cluster = Cluster(reward_retries=0)
    with serving(lambda *_: GOOD if next(is_up) else None) as url:
        with pytest.raises(RunError, match="could not be reached"):
            open_reward(tmp_path, url, cluster, print).try_out([EPISODES])
        assert open_reward(tmp_path, url, cluster, print)(EPISODES) == [0.5, -1]


def test_a_trial_does_not_wait_for_a_server_that_has_never_worked(service):
    reward, _ = service(*[(500, "KeyError: 'answer'")] * 2, retries=1, wait_seconds=60)
    with pytest.raises(RunError, match=r"KeyError.*last of 2 tries"):
        reward.try_out([EPISODES])


def test_a_wait_ends_with_ctrl_c_or_with_the_stage(service):
    def interrupt(_):
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()

    reward, _ = service((503, "", {"Retry-After": "50"}), retries=0, wait_seconds=60, warn=interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            reward(EPISODES)
    finally:
        signal.signal(signal.SIGINT, before)
    waiting = in_background(lambda: reward(EPISODES))
    reward.close()
    assert "no longer waited for" in str(waiting.exception(10))
