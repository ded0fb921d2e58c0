"""Chooses the sampler's cache for each call of an episode, so that a conversation's earlier tokens are read once."""

from ..trajectories import TurnRequest, TurnWriter
from .calls import Call

#: An episode's contexts are numbered in steps of this from its own number. So they share its row in a forward pass.
STRIDE = 2**32


class Contexts:
    """The caches that a sampler holds for one episode. To the sampler, each is an episode with a number of its own."""

    def __init__(self, episode: int, writer: TurnWriter, most_tokens: int) -> None:
        self.writer = writer
        #: The caches that no open call uses hold at most so many tokens together, as the memory plan assumes.
        self.most_tokens = most_tokens
        self._next_number = episode
        self._number_of: dict[Call, int] = {}
        #: The last call in each cache, the least recently used first.
        self._last_calls: dict[int, Call] = {}

    def turn_for(self, call: Call, limit: int) -> TurnRequest:
        """Give a call its parent's cache, or a copy of it if another call has gone on from there, or a new one."""
        parent = call.parent
        parent_number = self._number_of[parent] if parent else -1
        shares = None
        if parent and self._last_calls.get(parent_number) is parent:
            number = parent_number
            del self._last_calls[number]
        else:
            number = self._next_number
            self._next_number += STRIDE
            if parent and parent_number in self._last_calls:
                shares = (parent_number, len(parent.path) - 1)  # a turn's last token has not been read

        self._number_of[call] = number
        self._last_calls[number] = call
        return TurnRequest(number, call.prompt.tolist(), limit, call.seed, shares=shares)

    def trim(self, open_calls: set[Call]) -> None:
        """Free the least recently used caches, until the idle ones are within their limit."""
        idle = {number: len(call.path) for number, call in self._last_calls.items() if call not in open_calls}
        while sum(idle.values()) > self.most_tokens:
            oldest = next(iter(idle))
            del idle[oldest]
            del self._last_calls[oldest]
            self.writer.forget(oldest)

    def close(self) -> None:
        """Free all of the caches."""
        for number in self._last_calls:
            self.writer.forget(number)
