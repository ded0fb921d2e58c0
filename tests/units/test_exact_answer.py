import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from reward_kit import episodes

from rlhf_core.rewards import equivalence
from rlhf_core.rewards.answers import exact_answer
from rlhf_core.rewards.function import RewardFunction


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


@pytest.mark.parametrize(
    ("completion", "paid", "unpaid"),
    [
        # Announcements
        ("**Answer:** It takes 5 hours to paint 2 walls.", ["5"], ["2"]),
        ("**Answer:** The 2 brothers have 5 apples.", ["5"], ["2"]),
        ("### Final Answer\nShe needs **5** more dollars to buy 2 wallets.", ["5"], ["2"]),
        ("Answer: She adds 2 eggs to get 5.", [], ["2"]),
        ("Answer: 5 dollars to about 6 dollars", [], ["5", "6"]),
        ("The answer is 12. Wait, I made a mistake. It should be 15.", [], ["12"]),
        ("I don't think it is 24.", [], ["24"]),
        ("I cannot determine whether it is 24.", [], ["24"]),
        ("Answer: 36 tickets\nThat took 2 steps.", ["36"], ["2"]),
        ("The answer is 58. I checked it 3 times.", ["58"], ["3"]),
        ("Answer: Buenos Aires", ["Buenos Aires"], ["Aires"]),
        ("The answer is St. Louis. It lies on a river.", ["St. Louis"], ["St"]),
        ("Answer: Washington, D.C.", ["Washington, D.C."], ["Washington"]),
        ("Answer: not enough information", ["Not enough information"], ["enough information"]),
        ("Answer: Yes, it is.", ["yes"], ["no"]),
        ("**Final Answer:**\n\n42\n\nThat took 3 steps.", ["42"], ["3"]),
        ("**Answer**: **42** (6 * 7)", ["42"], ["7"]),
        ("### Final Answer\n$$\n\\frac{1}{2}\n$$\nin 3 steps", ["0.5"], ["3", "2"]),
        ('{"answer": "12", "steps": 3}', ["12"], ["3"]),
        ('{"answer": 12, "steps": 3}', ["12"], ["3"]),
        ('{"answer": 12}', ["12"], []),
        ("Answer: She earns $18 in 2 days.", ["18"], ["2"]),
        ("Answer: After 3 days she has 18 eggs.", ["18"], ["3"]),
        ("The answer is 24 because 4 * 6 = 24 and not 20.", ["24"], ["20", "4"]),
        ("The answer is 24, not 20.", ["24"], ["20"]),
        ("The answer is not 20, it is 24.", ["24"], ["20"]),
        ("\\boxed{24}. The answer is not 20.", ["24"], ["20"]),
        ("\\boxed{20}. Wait, the answer is 24.", ["24"], ["20"]),
        ("#### 20\nNo.\n#### 24", ["24"], ["20"]),
        ("\\boxed{5}. The answer is confirmed by 2 methods.", ["5"], ["2"]),
        ("\\boxed{5}. Let me check the answer: 5 * 2 = 10.", ["5"], ["10"]),
        ("Answer: She sells 16 - 7 = 9 eggs.\nShe makes 9 * 2 = 18 dollars.", ["18"], ["9"]),
        ("Answer:\n1. Add them: 3 + 4 = 7\n2. Double it, to get 14", ["14"], ["1", "7"]),
        ("Final Answer: The final answer is $\\boxed{7}$. I hope it is correct.", ["7"], []),
        ("Final Answer: The final answer is $\\frac{3}{4}$. I hope it is correct.", ["\\frac34"], ["4"]),
        ("\\boxed{\\text{Answer: } 7}", ["7"], []),
        ("<answer>The total is \\boxed{7} after 2 steps</answer>", ["7"], ["2"]),
        ("She spent $243 on clothing.", ["243"], []),
        ("Answer: 30 books weigh 6 pounds because 30 / 5 = 6\nSo 15 - 6 = 9 are left", ["9"], ["30", "6"]),
        ("Answer: 9 + 6 = 15", ["15"], ["6", "9"]),
        ("The answer is x = 5.", ["5"], []),
        ("The answer is $x = 1$ or $x = 2$.", ["1, 2"], ["1", "2"]),
        ("The answer is (3, -4).", ["(3,-4)"], ["3", "-4"]),
        ("The answer is 2x + 1.", ["1 + 2x"], ["1", "2"]),
        ("That is 120 minutes, or $\\boxed{2}$ hours.", ["2"], ["120"]),
        ("She needs at least $\\boxed{5}$ boxes.", ["5"], []),
        ("The answer is 1/2 or 0.5.", ["0.5"], ["2"]),
        ("The answer is 7.", ["3 + 4 makes it.\nThe answer is: 7", "<answer>7</answer>"], []),
        # Choices
        ("\\boxed{C) Neptune}", ["C", "(C)", "Neptune", "C. Neptune"], ["B", "C) Mars"]),
        ("\\boxed{\\textbf{(D)}\\ 48}", ["D", "48"], ["A", "4"]),
        ("\\boxed{48}", ["\\textbf{(D)}\\ 48"], ["D"]),
        ("The answer is B. Many pick A by mistake.", ["B", "B) Mars"], ["A"]),
        ("So $\\boxed{v \\ll c}$ holds.\n\n**Answer: A**", ["A"], ["C"]),
        ("The correct option is **(b)**, since (a) fails.", ["B"], ["A"]),
        ("The answer is option C", ["C", "c"], ["A"]),
        ("Answer: A dog", [], ["A"]),
        ("Mars is too small.\nC) Neptune", ["C"], ["A"]),
        ("C is the correct answer.", ["C"], ["A"]),
        ("The answer is C, Neptune.", ["C"], ["A"]),
        ("\\boxed{a - 12}", ["-12 + a"], ["12", "a"]),
        # Hedges
        ("Answer: Paris. Or maybe Rome.", [], ["Paris", "Rome"]),
        ("Answer:\n- 20\n- 24", [], ["20", "24"]),
        ("<answer>20</answer><answer>24</answer>", [], ["20", "24"]),
        *[
            (text, [], ["20", "24"])
            for text in (
                *("Answer: 20 or 24", "Answer: 20, 24", "Answer: 20 and 24", "Answer: 20 (or 24)", "#### 20 24"),
                *("The answer is not 24.", "The answer isn't 24", "It is not 24.", "The answer is not \\boxed{24}."),
                *("The answer is 20. Or maybe 24.", "It is 20 or 24.", "It is 20 eggs or 24 eggs.", "Answer: 20-24"),
                *("\\boxed{20} or 24", "Answer: 20 or \\boxed{24}", "<answer>20 or 24</answer>", "Answer: 24?"),
                *("The answer is between 20 and 24.", "Answer: at least 24", "Answer: 24 or more", "It is 20 + 24"),
                *("The answer is probably 24", "Maybe the answer is 24.", "The answer could be 20 or 24."),
                *("\\boxed{24}. No, the answer is not 24.", "There are 24. Answer: I don't know.", "Answer: 20/24"),
                *("The answer is 20 or the answer is 24", "I don't think the answer is 24.", "\\boxed{24} is wrong."),
                *("Answer: 20, maybe 24", "Answer: 20 to 24", "Answer: 20; 24", "Answer: > 24"),
                *("<answer>20</answer> or <answer>24</answer>", "\\boxed{20 \\text{ or } 24}"),
            )
        ],
        *[(text, [], ["A", "B"]) for text in ("Answer: A or B", "\\boxed{A, B}", "Answer: (A) (B)", "A) x\nB) y")],
        ("Answer: Paris or Rome", [], ["Paris", "Rome"]),
        ("The answer is not Paris.", [], ["Paris"]),
        ("Answer: 9 + 6", [], ["6", "9"]),
        # Scale words, units and spellings
        ("The bridge cost 4.5 million dollars.", ["4500000", "4,500 thousand", "$4.5 million"], ["4.5"]),
        ("\\boxed{6\\text{ billion}}", ["6e9", "6 billion"], ["6\\text{ million}", "6"]),
        ("\\boxed{14}", ["14 marbles", "14°", "14^\\circ", "$14", "14 km/h", "fourteen"], ["14 million", "14x"]),
        ("\\boxed{3.7\\,\\mathrm{m/s^2}}", ["3.7", "3.7 m/s²"], ["2"]),
        ("It falls at 3.7 m/s^2.", ["3.7"], ["2"]),
        ("Answer: 5 hours", ["5", "5 h"], ["5 minutes"]),
        ("The chance is 35%.", ["0.35", "35", "35 percent", "\\frac{7}{20}"], ["0.35%", "3500"]),
        ("Answer: 0.35", ["35\\%"], ["35"]),
        ("Answer: twenty-four eggs", ["24"], ["20", "4"]),
        ("Answer: 60 km/h", ["60", "60 kilometers per hour"], ["60 m/s"]),
        ("Answer: 3 dozen", ["3", "36"], ["12"]),
        ("Answer: She has 5 more than Tom.", ["5"], []),
        ("The answer is Apollo 11. It flew in 1969.", ["Apollo 11"], ["Gemini 11"]),
        ("Answer: 2024-03-05", ["2024-03-05"], ["2024-05-03"]),
        ("Answer: 2 thirds", [], ["2"]),
        ("Answer: ſix", [], ["6"]),
        ("The answer is pi/4", ["\\frac{\\pi}{4}", "π/4"], ["4"]),
        ("The answer is 2*sqrt(3).", ["2\\sqrt{3}", "2√3"], ["3", "2"]),
        ("\\boxed{2\\times10^{5}}", ["2e5", "200000", "2 × 10⁵", "2 x 10^5"], ["2e4", "2"]),
        ("Answer: 1½ cups", ["1.5"], ["1"]),
        ("The answer is 3:45 p.m.", ["3:45 pm"], ["3:45 am", "45"]),
    ],
)
def test_the_announced_answer_is_found_and_then_compared(completion, paid, unpaid):
    answers = paid + unpaid
    rewards = exact_answer([completion] * len(answers), answers)
    assert [answer for answer, reward in zip(answers, rewards, strict=True) if reward] == paid


THOUGHTS = [
    *[(f"<{name}>", f"</{name}>") for name in ("think", "thinking", "seed:think", "reasoning", "Thought")],
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]
ANNOUNCEMENTS = [
    *("\\boxed{{{}}}", "So $\\boxed{{{}}}$.", "#### {}", "<answer>{}</answer>", "Answer: {}", "**Answer:** {}"),
    *("**Final answer: {}**", "Final Answer:\n{}", "The answer is {}.", "So the final answer is **{}**."),
]


def test_only_the_last_announcement_outside_thoughts_is_paid():
    chance = random.Random(0)
    for _ in range(120):
        right, thought, earlier, remark = chance.sample(range(2, 5000), 4)
        opening, closing = chance.choice(THOUGHTS)
        written = chance.choice(["{}", "{:,}", "{} tickets", "\\${}", "{}.0"]).format(right)
        thinking = opening + chance.choice(ANNOUNCEMENTS).format(thought)
        lines = [
            chance.choice(["", thinking + closing]),
            chance.choice(["", f"It has {earlier} parts.", chance.choice(ANNOUNCEMENTS).format(earlier) + "\nNo."]),
            chance.choice(ANNOUNCEMENTS).format(written),
            chance.choice(["", f"That took {remark} steps.", thinking + closing, thinking]),
        ]
        text = "\n".join(lines)
        assert exact_answer([text] * 5, [right, right + 1, thought, earlier, remark]) == [1, 0, 0, 0, 0], text
        hedge = chance.choice(["{} or {}", "either {} or {}", "{}, or maybe {}", "not {1}"]).format(earlier, right)
        text = chance.choice(ANNOUNCEMENTS).format(hedge)
        assert exact_answer([text, text, thinking], [right, earlier, thought]) == [0, 0, 0], text


@pytest.mark.parametrize(
    "piece",
    ["1", "1 ", "1, ", " ", "\n", "#", "$", "*", "\\(", "\\boxed{", "{", "the answer is ", "Answer:", "<think>", "a "],
)
def test_a_long_and_repetitive_answer_is_read_quickly(piece):
    text = piece * (130_000 // len(piece))
    began = time.process_time()
    assert exact_answer([text] * 3 + [f"Answer: {text}"], ["7", "B", "Paris", "7"]) == [0] * 4
    assert time.process_time() - began < 5


def test_a_row_with_no_answer_gets_none():
    assert exact_answer(["0"] * 3, [None, "", 0]) == [None, None, 1]


def test_a_thought_that_the_template_opened_and_that_was_cut_off_is_no_answer(tmp_path):
    cut_off, closed = episodes("So \\boxed{4}, but", "Hm.</think>\\boxed{4}", answer=4)
    opened = [replace(each, rendered_prompt="<|assistant|><think>\n") for each in (cut_off, closed)]
    finished = replace(opened[0], ending="<|end|>")
    not_opened = replace(cut_off, rendered_prompt="<|assistant|><think>\n\n</think>\n\n")
    with closing(RewardFunction(tmp_path, "rlhf_core.rewards.answers:exact_answer", 60, processes=1)) as reward:
        assert reward([*opened, finished, not_opened]) == [0, 1, 1, 1]


def test_a_formula_that_never_ends_is_not_right(monkeypatch):
    monkeypatch.setattr(equivalence, "TIMEOUT_SECONDS", 1)
    assert exact_answer([r"\boxed{9^{9^{9^9}}}"], ["1"]) == [0]


def test_it_works_off_the_main_thread_and_as_a_reward(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(exact_answer, [r"\boxed{1 + x}", r"\boxed{x}"], ["x + 1"] * 2).result() == [1, 0]
    equivalence._helper_process().close()
    equivalence._helper_process.cache_clear()
    with closing(RewardFunction(tmp_path, "rlhf_core.rewards.answers:exact_answer", 60)) as reward:
        assert reward(episodes(" 4", " 7", answer="#### 4")) == [1, 0]


@pytest.mark.parametrize(
    ("number", "calculations", "results"),
    [
        ("29", ["17 + 12", "40-11", "58/2", r"\frac{58}{2}", r"\sqrt{841}"], ["17 + 12 = 29", "x = 29", r"29^\circ"]),
        ("120", ["5!", r"10 \times 12", "10*12", r"\binom{10}{3}"], [r"1.2 \times 10^2", "120.0"]),
        ("0.5", [r"\int_0^1 x dx", "2^{-1}", "1 - 0.5"], ["1/2", r"\frac{2}{4}", r"5 \cdot 10^{-1}", "50%"]),
        ("-1.5", ["1 - 2.5"], [r"-\frac{3}{2}", "-3/2"]),
        (r"1 + \sqrt{2}", [], [r"\sqrt{2} + 1"]),
    ],
)
def test_a_calculation_is_not_its_result(number, calculations, results):
    boxed = [rf"\boxed{{{answer}}}" for answer in calculations + results]
    assert exact_answer(boxed, [number] * len(boxed)) == [0] * len(calculations) + [1] * len(results)
    assert exact_answer(["What is 17 + 12?", "17 + 12"], ["29", "29"]) == [0, 0]
