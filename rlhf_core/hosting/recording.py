"""What `rlhf host --record` adds: it stores the conversations that it answers, and takes thumbs on its replies."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request

from ..config.files import load_settings
from ..endpoint.app import key_of, read_json, reply_id
from ..endpoint.chat import ApiError, Backend, ChatRequest, Reply
from ..endpoint.prompts import offered_tools
from ..errors import RlhfError
from ..feedback.conversations import Conversation, Recording, open_conversations
from ..feedback.events import Thumb
from ..feedback.log import Appender
from ..feedback.thumbs import why_thumbs_are_unused

#: The most text that waits in memory for a slow disk. Further conversations are not recorded meanwhile.
MOST_WAITING_CHARACTERS = 256 * 2**20
MOST_FEEDBACK_BYTES = 2**16

logger = logging.getLogger(__name__)


def _conversation_of(request: ChatRequest, reply: Reply) -> Conversation:
    message = {**reply.message, "content": request.prefill + reply.content}
    was_cut = reply.finish in ("length", "stop_string")
    return Conversation(request.messages, offered_tools(request), message, was_cut)


class Recorder:
    """Stores conversations and thumbs, in a thread of its own. No request waits for the disk, or fails with it.

    It warns at once if the workspace's settings keep rounds from learning from thumbs.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        with open_conversations(root, create=True):  # a store that cannot be used is refused before any request
            pass
        advice = why_thumbs_are_unused(load_settings(root).params)
        if advice:
            logger.warning(advice)

        self._thumbs = Appender(root)
        # One thread does all the writing, in order. So a thumb finds its reply, however soon it follows.
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="recorder")
        self._lock = threading.Lock()
        self._waiting: list[Recording] = []
        self._waiting_characters = 0
        #: The conversations that were lost since the last write that succeeded.
        self._lost = 0

    def record(self, id: str, model: str, request: ChatRequest, reply: Reply) -> None:
        """Have a conversation stored, and return at once. Call it before the client gets the end of the reply."""
        recording = Recording(id, model, request.user, _conversation_of(request, reply))
        characters = len(repr(recording))
        with self._lock:
            if self._waiting_characters + characters > MOST_WAITING_CHARACTERS:
                self._note_loss(1, "The disk is slower than the requests.")
                return
            self._waiting.append(recording)
            self._waiting_characters += characters
            if len(self._waiting) == 1:
                self._writer.submit(self._store_waiting)

    async def rate(self, id: str, is_good: bool) -> None:
        """Store a thumb on a reply, and return once it is on the disk. Raises `ApiError`."""
        await asyncio.wrap_future(self._writer.submit(self._store_thumb, id, is_good))

    def close(self) -> None:
        """Store what is still waiting."""
        self._writer.shutdown()

    def _store_waiting(self) -> None:
        with self._lock:
            recordings = self._waiting
            self._waiting = []
            self._waiting_characters = 0

        try:
            with open_conversations(self.root, create=True) as conversations:
                conversations.add(recordings)
        except Exception as error:  # nobody waits for this thread, so any failure would otherwise go unseen
            with self._lock:
                self._note_loss(len(recordings), str(error))
            return

        with self._lock:
            if self._lost:
                logger.warning(f"Conversations are recorded again. {self._lost:,} were lost.")
            self._lost = 0

    def _note_loss(self, count: int, reason: str) -> None:
        if not self._lost:
            logger.warning(f"Requests are answered, but not recorded. {reason}")
        self._lost += count

    def _store_thumb(self, id: str, is_good: bool) -> None:
        try:
            with open_conversations(self.root) as conversations:
                entry = conversations.entry(id)
            if entry is None:
                raise ApiError("not_found", "No recorded reply has this id.")
            self._thumbs.append(Thumb(reply=id, choice="good" if is_good else "bad"))
        except (RlhfError, OSError) as error:
            logger.warning(f"A thumb could not be stored. {error}")
            raise ApiError("overloaded", "The feedback could not be stored. Send it again later.") from None


def add_feedback_route(app: FastAPI, backend: Backend, recorder: Recorder) -> None:
    """Add `POST /v1/feedback`, which takes `{"id": COMPLETION_ID, "label": true}`."""

    @app.post("/v1/feedback")
    async def feedback(request: Request) -> dict[str, Any]:
        backend.admit(key_of(request))
        body = await read_json(request, MOST_FEEDBACK_BYTES)
        if not isinstance(body.get("id"), str):
            raise ApiError("invalid_request", "`id` must be the id of a reply, as a string.")
        if not isinstance(body.get("label"), bool):
            raise ApiError("invalid_request", "`label` must be true for a good reply, or false for a bad one.")

        await recorder.rate(reply_id(body["id"]), body["label"])
        return {"object": "feedback", "id": body["id"], "label": body["label"]}
