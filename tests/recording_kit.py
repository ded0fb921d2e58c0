"""Traffic and thumbs for a workspace, as `rlhf host --record` would store them."""

import asyncio
import subprocess
import uuid

from rlhf_core.endpoint.chat import ChatRequest, Reply
from rlhf_core.feedback.conversations import store_folder


def said(role, content):
    return {"role": role, "content": content}


def record(recorder, question, answer="fine", user=None, thumb=None, finish="stop", **request):
    """Record one exchange, and return the reply's id. `question` is a text, or a list of messages."""
    messages = [said("user", question)] if isinstance(question, str) else question
    reply_id = uuid.uuid4().hex
    recorder.record(reply_id, "round-1", ChatRequest(messages, user=user, **request), Reply(answer, finish, 1))
    if thumb is not None:
        asyncio.run(recorder.rate(reply_id, thumb))
    return reply_id


def wait_for(recorder):
    recorder._writer.submit(lambda: None).result()


def stored_bytes(root):
    return b"".join(path.read_bytes() for path in sorted(store_folder(root).iterdir()))


def git_objects(root):
    """Return the content of every object that git has, whether or not anything points to it."""
    command = ["git", "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
