"""The labelling page's web server. The browser learns nothing of models, rewards or why a pair is asked."""

import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from rlhf_core.errors import RlhfError
from rlhf_core.feedback.events import Choice
from rlhf_core.feedback.index import STATE
from rlhf_core.feedback.labelling_queue import LabellingQueue, sides_for
from rlhf_core.feedback.questions import Question
from rlhf_core.workspace.labelling.pair_sampling import Awaited
from rlhf_core.workspace.labelling.pair_supply import PairSupply

from .guidelines import Guidelines
from .markup import code_styles
from .message_parts import render_message, render_tools

HERE = Path(__file__).parent
TOKEN_FILE = f"{STATE}/token"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
NO_TOKEN = "This address lacks the right token. Use the whole address that `rlhf label` printed."
LONGEST_COMMENT = 5000
#: What a labeller is told while there is no pair. The details may name a model, so only `rlhf status` gives them.
AWAITED: dict[Awaited | None, str] = {
    None: "New pairs are about to be sampled, and will appear here.",
    "sampling": "New pairs are being sampled, and will appear here.",
    "run": "A training run is under way. New pairs will be sampled when it has ended, and will appear here.",
    "repair": "No new pairs could be sampled. Please tell whoever runs this page: `rlhf status` gives the reason.",
}
#: The choice that each of the page's buttons stands for.
CHOICES: dict[str, Choice] = {"left": "first", "right": "second", "tie": "tie", "both_bad": "both_bad", "skip": "skip"}


class PostedName(BaseModel):
    """The body of a request that only names the labeller."""

    labeller: Annotated[str, Field(max_length=1000)]


class PostedChoice(PostedName):
    """The body of a request to store a choice."""

    pair: Annotated[str, Field(max_length=100)]
    choice: Literal["left", "right", "tie", "both_bad", "skip"]
    comment: Annotated[str, Field(max_length=LONGEST_COMMENT)] = ""


class PostedUndo(PostedName):
    """The body of a request to take a choice back."""

    judgement: Annotated[str, Field(max_length=100)]


def page_token(root: Path) -> str:
    """Return the secret that the page's address must hold. It is stored, so that open pages work after a restart."""
    path = root / TOKEN_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(secrets.token_urlsafe(24))
    return path.read_text().strip()


def _render_pair(labeller: str, question: Question) -> dict[str, Any]:
    """Return a pair as the page draws it. Its id comes back with the choice, and says which answer was on each side."""
    order = sides_for(labeller, question)
    answers = []
    for side, turns in zip(order, question.turns(order), strict=True):
        messages = [render_message(turn) for turn in turns]
        answers.append({"messages": messages, "cut_off": not question.finished[side]})

    return {
        "id": f"{question.subject}-{question.screen(order)}",
        "task": question.task,
        "tools": render_tools(question.tools or []),
        "prompt": [render_message(turn) for turn in question.prompt],
        "answers": answers,
    }


def _require_token(app: FastAPI, token: str) -> None:
    """Refuse any request without the token, but for static files, and give every response the security headers."""

    @app.middleware("http")
    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        is_public = request.scope["path"].startswith("/static/")
        sent_token = request.query_params.get("token", "")
        if is_public or secrets.compare_digest(sent_token.encode(), token.encode()):
            response = await call_next(request)
        else:
            response = PlainTextResponse(NO_TOKEN, 403)
        response.headers.update(HEADERS)
        return response


def _explain_errors(app: FastAPI) -> None:
    """Turn errors into responses whose `detail` the page shows to the labeller."""

    @app.exception_handler(RlhfError)
    def refused(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return JSONResponse({"detail": f"Nothing was stored. {problem['loc'][-1]}: {problem['msg']}."}, 422)

    @app.exception_handler(OSError)
    def cannot_store(_: Request, error: OSError) -> Response:
        return JSONResponse({"detail": f"The server cannot store it: {error.strerror}."}, 503)


def build_app(root: Path, supply: PairSupply, guidelines: Guidelines) -> FastAPI:
    """Build the web application. Each call of its API replies with what the labeller sees next."""
    app = FastAPI(openapi_url=None)
    queue = LabellingQueue(root)
    _require_token(app, page_token(root))
    _explain_errors(app)

    @app.get("/")
    def page() -> Response:
        return FileResponse(HERE / "page.html")

    @app.get("/static/code.css")
    def code_css() -> Response:
        return Response(code_styles(), media_type="text/css")

    @app.post("/api/next")
    def next_pair(posted: PostedName) -> dict[str, Any]:
        upcoming = queue.next_pair(posted.labeller)
        pair = None
        if upcoming.question:
            pair = _render_pair(posted.labeller, upcoming.question)

        return {
            "pair": pair,
            "done": upcoming.done,
            "total": upcoming.total,
            "own": upcoming.judged_by_labeller,
            "skipped": upcoming.skipped,
            "last": upcoming.last_choice_id,
            "awaited": AWAITED[supply.state.awaited],
            "guidelines": guidelines.html(),
        }

    @app.post("/api/choose")
    def choose(posted: PostedChoice) -> dict[str, Any]:
        subject, _, screen = posted.pair.partition("-")
        comment = posted.comment.strip() or None
        queue.choose(posted.labeller, subject, CHOICES[posted.choice], screen, comment)
        return next_pair(posted)

    @app.post("/api/undo")
    def undo(posted: PostedUndo) -> dict[str, Any]:
        undone = queue.undo(posted.labeller, posted.judgement)
        return next_pair(posted) | {"comment": undone.comment}

    @app.post("/api/unskip")
    def unskip(posted: PostedName) -> dict[str, Any]:
        queue.unskip(posted.labeller)
        return next_pair(posted)

    app.mount("/static", StaticFiles(directory=HERE / "static"))
    return app


def serve(app: FastAPI, listener: socket.socket) -> None:
    """Serve the application on an open socket, until a signal ends it."""
    # There is no access log, since it would hold the token.
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
    uvicorn.Server(config).run([listener])
