import threading
import time
from email.utils import formatdate

import numpy as np
import pytest
from reward_kit import episodes, serving

from rlhf_core.errors import RunError
from rlhf_core.rewards import endpoint
from rlhf_core.rewards.external import RewardService
from rlhf_core.rewards.sources import kind_of
from rlhf_core.rewards.totals import Part, weighted_sum, with_neutral_scores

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
    assert kind_of(source) == kind


def test_a_reward_that_does_not_apply_adds_nothing_and_an_unknown_one_leaves_the_answer_unscored():
    functions = [Part(2, [1, None, None], True), Part(1, [5, 5, None], True), Part(0, [None, 1, 1])]
    np.testing.assert_equal(weighted_sum(functions), [7, 5, np.nan])
    np.testing.assert_equal(weighted_sum([*functions, Part(1, [None, 3, 3])]), [np.nan, 8, 3])


def test_an_unscored_answer_learns_from_the_mean_of_its_group_or_batch():
    scores = np.array([2, np.nan, 4, np.nan, np.nan, np.nan, 6, 6, 7])
    assert with_neutral_scores(scores, 3).tolist() == [2, 3, 4, 5, 5, 5, 6, 6, 7]
    with pytest.raises(RunError, match="None of a step's 3 answers"):
        with_neutral_scores(scores[3:6], 1)


@pytest.fixture
def service(monkeypatch):
    """Give it its replies, each a status and a body, or None for silence."""
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0)
    replies, requests, over = [], [], threading.Event()

    def respond(request, body):
        requests.append((request.headers["Authorization"], body, time.monotonic()))
        return replies.pop(0) or (over.wait(30) and GOOD)

    def make(*given, retries):
        replies.extend(given)
        return RewardService(f"{url}/?key=hidden", 2, retries, print), requests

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
    assert endpoint.retry_after(formatdate(time.time() + 900, usegmt=True)) == pytest.approx(900, abs=60)
    assert endpoint.retry_after("soon") == 0


@pytest.mark.parametrize(
    ("reply", "tries", "message"),
    [
        ((200, '{"rewards": [null, 1]}'), 3, "None for answer 0.*last of 3"),
        ((401, ""), 1, "status 401. Check RLHF_REWARD_TOKEN"),
        ((503, "", {"Retry-After": "86400"}), 1, "a wait of 86400 seconds"),
    ],
)
def test_a_service_that_stays_bad_stops_the_run(service, reply, tries, message):
    reward, requests = service(*[reply] * 3, retries=2)
    with pytest.raises(RunError, match=message) as raised:
        reward(EPISODES)
    assert len(requests) == tries and "hidden" not in str(raised.value)
