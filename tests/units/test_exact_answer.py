from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from reward_kit import episodes

from rlhf_core.rewards import equivalence
from rlhf_core.rewards.answers import exact_answer
from rlhf_core.rewards.external import RewardFunction


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("3 + 4 = 7\n#### 1,250\nNext: 9", "so 5 in all\n#### 1250", 1),
        ("She has 12, then pays $18.00.", "#### 18", 1),
        ("She pays $5 and then $18.", "#### 18", 1),
        ("#### 18 dollars\nNext: 9", 18, 1),
        ("The area is 18 cm^2", 18, 1),
        ("It is 18, or maybe 19", "#### 18", 0),
        ("10-3", "#### -3", 0),
        ("The change is -$3", "#### -3", 1),
        (r"\boxed{1/2} of 8", 0.5, 1),
        ("no idea", "#### 0", 0),
        ("#### Paris.", "paris", 1),
        (r"\boxed{listen}", "silent", 0),
        (r"So it is $\boxed{\frac{1}{2}}$.", "2", 0),
        (r"So it is $\boxed{\frac{3}{8}}$.", r"\frac{3}{8}", 1),
        (r"The side is \boxed{5\sqrt{7}}", r"5\sqrt{7}", 1),
        (r"The side is \boxed{\sqrt{7}}", "7", 0),
        (r"The area is \boxed{9\pi}", "9", 0),
        (r"The point is \boxed{(4, 6)}", "4", 0),
        (r"The pair is \boxed{\left(1,\frac{2}{5}\right)}", r"\left( 1, \frac{2}{5} \right)", 1),
        ("#### Step 1\nAdd them: \\boxed{30}", "30", 1),
        ("#### Step 1\nAdd them: \\boxed{30}", "1", 0),
        ("#### Step 1\n3 + 4 = 7", "7", 1),
        (r"I pick \boxed{\text{C}}", "C", 1),
        (r"It is \fbox{14}, after 3 tries", "14", 1),
        (r"The answer is \frac{1}{2}", "2", 0),
        (r"So $x^2 + 2x + 1$.", "(x+1)^2", 1),
        (r"\boxed{1} or \boxed{2}", "2", 0),
        (r"$\boxed{2}$ and $\boxed{1}$", "1, 2", 1),
        (r"\boxed{\frac{1}{2}", "2", 0),
        (r"\boxed{x + 2h}", "x + 2", 0),
        (r"\boxed{\frac12 \text{ cm}}", "0.5", 1),
        (r"\boxed{50}", r"50\%", 1),
        (r"\boxed{50\%}", "0.5", 1),
        (r"\boxed{52_8}", "52_9", 0),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}", 0),
        ("The change is \N{MINUS SIGN}5", "5", 0),
        ("The change is \N{MINUS SIGN}5", "-5", 1),
        ("It is 3 1/2", "1/2", 0),
        ("It is 3 1/2", "3.5", 1),
        (r"\boxed{5 cm}", r"5\text{ km}", 0),
        (r"\boxed{5 ft}", r"5\text{ feet}", 1),
        (r"\boxed{3:00 \text{ p.m.}}", r"3:00 \text{ a.m.}", 0),
        (r"\boxed{5\text{ or more}}", "5", 0),
        (r"\boxed{\text{at least } 5}", "5", 0),
        ("So x > 5", "5", 0),
        ("<answer>Paris</answer>", "Paris", 1),
        ("<answer>4</answer> That took 3 steps.", "4", 1),
        (r"\boxed{41}</think>", "41", 0),
        (r"<think>Maybe \boxed{41}, but", "41", 0),
        ("The answer is (C).", "C", 1),
        ("**Answer: yes**", "yes", 1),
        ("Answer: 42\n\nI checked 3 times.", "42", 1),
        (r"<think>\boxed{3}?</think>It is 4.", "3", 0),
    ],
)
def test_right_answers_are_paid_and_near_misses_are_not(completion, answer, expected):
    assert exact_answer([completion], [answer]) == [expected]


def test_a_formula_that_never_ends_is_not_right(monkeypatch):
    monkeypatch.setattr(equivalence, "SECONDS", 1)
    assert exact_answer([r"\boxed{9^{9^{9^9}}}"], ["1"]) == [0]


def test_it_works_off_the_main_thread_and_as_a_reward(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(exact_answer, [r"\boxed{\sqrt{4}}", r"\boxed{\sqrt{2}}"], [2, 2]).result() == [1, 0]
    equivalence._helper().close()
    equivalence._helper.cache_clear()
    with closing(RewardFunction(tmp_path, "rlhf_core.rewards.answers:exact_answer", 60)) as reward:
        assert reward(episodes(" 4", " 7", answer="#### 4")) == [1, 0]
