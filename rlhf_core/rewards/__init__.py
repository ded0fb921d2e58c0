"""Rewards that this project does not train: functions, services, LLM judges, and reward models from other tools.

`interface.py` describes what a reward is given and what it returns. `external.py` opens the reward that a setting
names. `answers.py` is the built-in reward for questions with one right answer.
"""
