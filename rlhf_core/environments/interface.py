"""The class that describes an environment. This module imports only the standard library."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

#: A chat message, such as `{"role": "user", "content": "Try again."}`.
Message = dict[str, Any]
#: One message or several. A plain string stands for a message of the user.
Messages = str | Message | Sequence[str | Message]
#: A tool as JSON, such as `{"name": "submit", "description": "...", "parameters": {...}}`.
ToolSchema = dict[str, Any]


class StepResult(NamedTuple):
    """What `Environment.step` returns. A plain tuple of these three does as well."""

    #: The observation for the policy. It may be empty only if the episode is done, and has no assistant messages.
    #: A message with `"is_error": True` counts as a bad call.
    messages: Messages | None
    #: A finite number. None counts as 0. The rewards of all steps are added up.
    reward: float | None
    #: Whether the episode is over.
    done: bool


class Environment:
    """The user's side of an episode: it sets the task, answers each turn of the policy, and gives rewards.

    `ppo.environment` names the class, as in `guess.py:Guess`. Subclassing is optional: a class with the same methods
    behaves in the same way. It needs `step`, or functions in `tools`, or both. Any method or tool may be `async`.

        class Guess(Environment):
            def reset(self, prompt, fields):
                self.secret = random.randint(1, fields["highest"])
                return [{"role": "user", "content": prompt}]

            def step(self, message):
                if message["content"].strip() == str(self.secret):
                    return [], 1.0, True
                return [{"role": "user", "content": "No. Try again."}], -0.1, False

    Each episode runs in a process of its own, and creates one object of the class, with no arguments. Nothing carries
    over between episodes, so open connections and start threads in `reset`.

    An episode fails if a method raises, returns something else than is described here, or ends its process. A failed
    episode is unscored. Its reward is not 0.
    """

    #: The tools that the policy may call. `reset` may set them too. If there are none, the row's `tools` are used.
    #:
    #: A function is run on the policy's arguments, and its result or its exception goes back to the policy. Its
    #: schema comes from its signature and docstring. The calls of a tool that is given as a schema go to `step`.
    #: An `McpServer` stands for its tools, which are run as functions are.
    tools: Sequence[Any] = ()

    def reset(self, prompt: str, messages: list[Message], fields: dict[str, Any], seed: int) -> Messages | None:
        """Start the episode, and return its first messages. None, the default, keeps the row's messages.

        An override names only the arguments that it needs:

        - `prompt`: the text of the row's last user message.
        - `messages`: the row's whole prompt.
        - `fields`: the row's other columns.
        - `seed`: the same for all episodes of one prompt. Python, NumPy and torch are already seeded with it.
        """
        return None

    def step(self, message: Message) -> tuple[Messages | None, float | None, bool]:
        """Answer one turn of the policy with `(messages, reward, done)`, which `StepResult` describes.

        `message["content"]` is all that the model wrote, with its reasoning. `message["tool_calls"]`, if present,
        holds the calls of tools that were given as schemas. A turn that only calls functions does not come here.

        By default, the episode ends. If this method is not overridden, the environment gives no reward at all, which
        is not the same as a reward of 0: the configured reward alone then scores the episode.
        """
        return StepResult(messages=[], reward=0.0, done=True)

    def close(self) -> None:
        """Clean up at the end of the episode. It is not called after a failure."""


def defines(environment: object, name: str) -> bool:
    """Return whether an environment has a method of its own by this name, and not just `Environment`'s default."""
    if not hasattr(environment, name):
        return False
    function = getattr(getattr(environment, name), "__func__", None)
    return function is not getattr(Environment, name)


def method_of(environment: object, name: str) -> Callable[..., Any]:
    """Return an environment's method, or `Environment`'s default if it has none."""
    method = getattr(environment, name, None)
    if method:
        return method
    return getattr(Environment(), name)
