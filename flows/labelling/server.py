"""The labelling page's server. The browser learns nothing of models, rewards or why a pair is asked."""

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
from .messages import shown, shown_tools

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
#: What a labeller is told who has no pair. The reasons may name a model, so only `rlhf status` gives them.
AWAITED: dict[Awaited | None, str] = {
    None: "New pairs are about to be sampled, and will appear here.",
    "sampling": "New pairs are being sampled, and will appear here.",
    "run": "A training run is under way. New pairs will be sampled when it has ended, and will appear here.",
    "repair": "No new pairs could be sampled. Please tell whoever runs this page: `rlhf status` gives the reason.",
}
CHOICES: dict[str, Choice] = {"left": "first", "right": "second", "tie": "tie", "both_bad": "both_bad", "skip": "skip"}


class Person(BaseModel):
    labeller: Annotated[str, Field(max_length=1000)]


class PostedChoice(Person):
    pair: Annotated[str, Field(max_length=100)]
    choice: Literal["left", "right", "tie", "both_bad", "skip"]
    comment: Annotated[str, Field(max_length=LONGEST_COMMENT)] = ""


class Undone(Person):
    judgement: Annotated[str, Field(max_length=100)]


def page_token(root: Path) -> str:
    """The workspace's token. It outlasts a restart, so that open pages go on working."""
    path = root / TOKEN_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(secrets.token_urlsafe(24))
    return path.read_text().strip()


def _pair(labeller: str, question: Question) -> dict[str, Any]:
    """Describe a pair for the page. Its id comes back with the choice, and says what stood on which side."""
    order = sides_for(labeller, question)
    answers = [
        {"messages": list(map(shown, turns)), "cut_off": not question.finished[side]}
        for side, turns in zip(order, question.turns(order), strict=True)
    ]
    return {
        "id": f"{question.subject}-{question.screen(order)}",
        "tools": shown_tools(question.tools or []),
        "prompt": list(map(shown, question.prompt)),
        "answers": answers,
    }


def build_app(root: Path, supply: PairSupply, guidelines: Guidelines) -> FastAPI:
    app = FastAPI(openapi_url=None)
    desk = LabellingQueue(root)
    token = page_token(root).encode()

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        is_public = request.scope["path"].startswith("/static/")
        is_allowed = is_public or secrets.compare_digest(request.query_params.get("token", "").encode(), token)
        response = await answer(request) if is_allowed else PlainTextResponse(NO_TOKEN, 403)
        response.headers.update(HEADERS)
        return response

    @app.exception_handler(RlhfError)
    def refuse(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return JSONResponse({"detail": f"Nothing was stored. {problem['loc'][-1]}: {problem['msg']}."}, 422)

    @app.exception_handler(OSError)
    def cannot_store(_: Request, error: OSError) -> Response:
        return JSONResponse({"detail": f"The server cannot store it: {error.strerror}."}, 503)

    @app.get("/")
    def page() -> Response:
        return FileResponse(HERE / "page.html")

    @app.get("/static/code.css")
    def code_css() -> Response:
        return Response(code_styles(), media_type="text/css")

    @app.post("/api/next")
    def next_pair(person: Person) -> dict[str, Any]:
        turn = desk.next_turn(person.labeller)
        return {
            "pair": turn.question and _pair(person.labeller, turn.question),
            "done": turn.done,
            "total": turn.total,
            "own": turn.own,
            "skipped": turn.skipped,
            "last": turn.last,
            "awaited": AWAITED[supply.state.awaited],
            "guidelines": guidelines.html(),
        }

    @app.post("/api/choose")
    def choose(chosen: PostedChoice) -> dict[str, Any]:
        subject, _, screen = chosen.pair.partition("-")
        desk.choose(chosen.labeller, subject, CHOICES[chosen.choice], screen, chosen.comment.strip() or None)
        return next_pair(chosen)

    @app.post("/api/undo")
    def undo(undone: Undone) -> dict[str, Any]:
        taken_back = desk.undo(undone.labeller, undone.judgement)
        return next_pair(undone) | {"comment": taken_back.comment}

    @app.post("/api/unskip")
    def unskip(person: Person) -> dict[str, Any]:
        desk.unskip(person.labeller)
        return next_pair(person)

    app.mount("/static", StaticFiles(directory=HERE / "static"))
    return app


def serve(app: FastAPI, listener: socket.socket) -> None:
    # The access log would hold the token.
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
    uvicorn.Server(config).run([listener])
