"""One episode of an agent: it accepts or refuses each call, keeps to the limits, and says how the episode ended."""

import hashlib
import json
import math
import shlex

import numpy as np

from ..datasets.rows import excerpt
from ..endpoint.chat import ApiError, ChatRequest
from ..endpoint.prompts import offered_tools, prompt_tokens, tokens_after_turn
from ..endpoint.reply_writer import Written
from ..environments.dialogue import Dialogue
from ..environments.episode import LEFT_OUT_CHARACTERS, LONGEST_TOKEN, EpisodeFailed
from ..runtime.isolation import describe_exit
from ..trajectories import Ending, SamplingRequest, Trajectory, Transcript
from .agent_process import REWARD_LINE, AgentExit
from .calls import Call, find_parent, last_turn_index
from .spec import AgentSpec
from .token_tree import as_trajectory, common_length, in_order

#: An agent is ended once its episode's limits have refused it this often. Before that it may wind up by itself.
MOST_REFUSALS = 3
#: This many characters of an agent's last error are quoted.
QUOTED_CHARACTERS = 300


class AgentEpisode:
    """The calls that an agent has made so far, and what is left of its limits."""

    def __init__(
        self,
        number: int,
        request: SamplingRequest,
        seed: int,
        spec: AgentSpec,
        dialogue: Dialogue,
        max_new_tokens: int,
        positions: int | None,
    ) -> None:
        self.number = number
        self.request = request
        self.seed = seed
        self.spec = spec
        self.dialogue = dialogue
        self.max_new_tokens = max_new_tokens
        #: The longest context that the model can read, if it has a limit.
        self.positions = positions

        self.transcript = Transcript(task=request.task, is_agent=True)
        self.calls: list[Call] = []
        self.open_calls: set[Call] = set()
        #: The tokens that turns and later prompts may still take. What the open calls have written is not taken off.
        self.tokens_left = max_new_tokens
        #: The limit that has cut the episode off, if one has.
        self.limit_reached: Ending | None = None
        #: Whether a limit cut the agent off before it gave its reward. The episode then gets at most 0.
        self.lacks_reward = False
        self._refusals = 0
        self._last_refusal: str | None = None
        self._wave = 0

    @property
    def name(self) -> str:
        """The agent, as a message names it."""
        return f"The agent `{shlex.join(self.spec.command)}`"

    @property
    def is_over(self) -> bool:
        """Whether the agent should be ended, because it has failed or goes on calling past its limits."""
        return self._refusals >= MOST_REFUSALS or self.transcript.problem is not None

    def anew(self) -> "AgentEpisode":
        """Return this episode as it was before its first call."""
        return AgentEpisode(
            self.number, self.request, self.seed, self.spec, self.dialogue, self.max_new_tokens, self.positions
        )

    def accept(self, request: ChatRequest, being_written: int) -> Call:
        """Open a call, or raise the `ApiError` that refuses it. The open calls have `being_written` tokens so far."""
        try:
            return self._open(request, self.tokens_left - being_written)
        except ApiError as refusal:
            self._last_refusal = refusal.message
            raise

    def _open(self, request: ChatRequest, room: int) -> Call:
        if len(self.calls) >= self.spec.max_turns:
            raise self._past_limit("max_turns", f"This episode has made the {self.spec.max_turns} calls of max_turns.")
        characters = sum(len(message["content"]) for message in request.messages)
        if characters > LONGEST_TOKEN * (self.spec.prompt_limit + self.max_new_tokens):
            raise self._no_room(request)

        parent = find_parent(request, self._finished_calls())
        prompt = self._prompt(request, parent)
        new_tokens = 0
        if self.calls:
            new_tokens = len(prompt) - max(common_length(prompt, call.path) for call in self.calls)
            if new_tokens >= room:
                raise self._no_room(request)
        elif len(prompt) > self.spec.prompt_limit:
            raise self._no_room(request)

        # This comes after the episode's own limits, because vLLM is started with a context that is just above them.
        if self.positions and len(prompt) >= self.positions:
            message = f"The model's maximum context length is {self.positions} tokens. The request has {len(prompt)}."
            raise ApiError("context_length", message)

        self.tokens_left -= new_tokens
        if not self.open_calls:
            self._wave += 1
        call = Call(request, prompt, parent, self._seed_for(prompt), self._wave)
        self.calls.append(call)
        self.open_calls.add(call)
        return call

    def _finished_calls(self) -> list[Call]:
        """Return the calls whose turn ends in a stop token. Only their tokens can be gone on from."""
        stop_ids = self.dialogue.renderer.stop_ids
        return [call for call in self.calls if call.turn and call.turn.tokens[-1] in stop_ids]

    def _prompt(self, request: ChatRequest, parent: Call | None) -> np.ndarray:
        """Tokenise a request. The tokens of a conversation that it goes on from are kept, and never rendered again."""
        if parent is None:
            return np.array(prompt_tokens(self.dialogue, request), dtype=np.int32)
        turn_index = last_turn_index(request.messages)
        assert turn_index is not None
        known = parent.path
        added = tokens_after_turn(self.dialogue, request, turn_index, int(known[-1]))
        return np.concatenate([known, np.array(added, dtype=np.int32)])

    def _seed_for(self, prompt: np.ndarray) -> int:
        """Derive a call's seed from its prompt, so that the order in which parallel calls arrive does not matter."""
        repeats = sum(np.array_equal(call.prompt, prompt) for call in self.calls)
        digest = hashlib.sha256(f"{self.seed} {repeats} ".encode() + prompt.tobytes()).digest()
        return int.from_bytes(digest[:7])

    def _past_limit(self, limit: Ending, message: str) -> ApiError:
        self.limit_reached = self.limit_reached or limit
        self._refusals += 1
        return ApiError("invalid_request", message)

    def _no_room(self, request: ChatRequest) -> ApiError:
        """Build the refusal of a request that is too long. If it is the first, the episode fails."""
        if self.calls:
            self.transcript.left_out = request.messages[-1]["content"][:LEFT_OUT_CHARACTERS]
            message = f"This request does not fit in the episode's max_new_tokens ({self.max_new_tokens})."
            return self._past_limit("max_new_tokens", message)

        problem = (
            f"{self.name} began with a request of more tokens than the {self.spec.prompt_limit:,} that "
            "data.max_prompt_length allows. Raise that, with data.max_length."
        )
        self.fail(EpisodeFailed(problem))
        return ApiError("context_length", problem)

    def turn_limit(self, call: Call) -> int:
        """Return the most tokens that a call's turn may have."""
        limits = [self.tokens_left, call.request.max_tokens, self.spec.max_turn_tokens]
        if self.positions:
            limits.append(self.positions - len(call.prompt))
        return max(1, min(limit for limit in limits if limit is not None))

    def answer(self, call: Call, written: Written, is_out_of_tokens: bool = False) -> None:
        """Close a call with the turn that the agent is given. `is_out_of_tokens` says that it was cut short."""
        self.open_calls.remove(call)
        self.tokens_left -= len(written.turn.tokens)
        if len(written.turn.tokens):
            call.answer(written.turn, written.reply)
        self.transcript.bad_calls += written.has_malformed_call
        if written.reply.finish == "length" and (is_out_of_tokens or self.tokens_left <= 0):
            self.limit_reached = self.limit_reached or "max_new_tokens"

    def abandon(self, call: Call) -> None:
        """Close a call that the agent no longer waits for. It never sees the turn, so that is not trained."""
        self.open_calls.remove(call)

    def fail(self, failure: EpisodeFailed) -> None:
        """Leave the episode unscored. The first failure is the one that is told."""
        if self.transcript.problem is None:
            self.transcript.ending = failure.ending
            self.transcript.problem = str(failure)

    def end(self, agent_exit: AgentExit | None) -> None:
        """Record the episode's reward and its ending. `agent_exit` is None if the agent did not end by itself."""
        if self.transcript.problem:
            return
        try:
            self._require_success(agent_exit)
            self.transcript.reward = self._reward(agent_exit)
        except EpisodeFailed as failure:
            self.fail(failure)
            return

        own_ending: Ending = "turn_limit" if self._answered_calls()[-1].was_cut_short else "done"
        self.transcript.ending = self.limit_reached or own_ending

    def _require_success(self, agent_exit: AgentExit | None) -> None:
        """Raise `EpisodeFailed` if the agent crashed or never called. To crash on reaching a limit is no failure."""
        if agent_exit and agent_exit.status and not self.limit_reached:
            problem = f"{self.name} {describe_exit(agent_exit.status)}."
            if agent_exit.last_error_line:
                problem += f" Its last error was: {agent_exit.last_error_line[:QUOTED_CHARACTERS]}"
            if agent_exit.error_place:
                problem += f" ({agent_exit.error_place})"
            raise EpisodeFailed(problem)

        if self._answered_calls():
            return
        if self._last_refusal:
            raise EpisodeFailed(f"{self.name} got no turn of the policy. It was refused: {self._last_refusal}")
        raise EpisodeFailed(
            f"{self.name} ended without a turn of the policy. It has to take the server from OPENAI_BASE_URL or "
            "ANTHROPIC_BASE_URL, and the key from OPENAI_API_KEY or ANTHROPIC_API_KEY."
        )

    def _reward(self, agent_exit: AgentExit | None) -> float | None:
        """Return the reward on the agent's last line, or None if it has given none."""
        if agent_exit and REWARD_LINE.match(agent_exit.last_line):
            return self._read_reward(agent_exit.last_line)
        # An earlier line is never taken for the reward, because it could be the policy's own text.
        if agent_exit and agent_exit.has_reward_line and not self.limit_reached:
            raise EpisodeFailed(f"{self.name} printed more after its reward, which has to be its last line.")
        if not self.spec.gives_only_reward:
            return None
        if self.limit_reached:  # if it were unscored, running into a limit would cost nothing
            self.lacks_reward = True
            return 0.0
        raise EpisodeFailed(
            f'{self.name} printed no {{"reward": x}} as its last line, and its task has no other reward.'
        )

    def _read_reward(self, line: str) -> float | None:
        try:
            reward = json.loads(line).get("reward")
            if reward is None:
                return None
            if math.isfinite(reward):
                return float(reward)
        except (ValueError, TypeError, OverflowError, RecursionError):
            pass
        raise EpisodeFailed(
            f"{self.name} printed {excerpt(line)} as its last line. A reward has to be JSON with a finite number, "
            'such as {"reward": 0.5}.'
        )

    def _answered_calls(self) -> list[Call]:
        answered = [call for call in self.calls if call.turn]
        if not answered:
            return []
        return in_order(answered, self.spec.needs_time_order)

    def trajectory(self) -> Trajectory:
        """Return the ended episode as one trajectory. It has no tokens if the policy has had no turn."""
        calls = self._answered_calls()
        if not calls:
            self.transcript.messages = self.request.messages
            self.transcript.opening = len(self.request.messages)
            return Trajectory.of([], [], transcript=self.transcript)

        *earlier, last = calls
        first = last
        while first.parent:
            first = first.parent
        continued = {call.parent for call in calls}

        transcript = self.transcript
        transcript.messages = last.conversation
        transcript.tools = offered_tools(last.request)
        transcript.opening = len(first.request.messages)
        transcript.turns = len(calls)
        transcript.new_tokens = self.max_new_tokens - self.tokens_left
        transcript.other_conversations = [call.conversation for call in earlier if call not in continued]
        return as_trajectory(calls, transcript)
