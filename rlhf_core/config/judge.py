"""The YAML file of an LLM judge, which names the model that grades answers and gives its rubric."""

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, model_validator

from ..errors import InputError
from .files import validate
from .section import Section
from .yaml_files import read_yaml


class JudgeFile(Section):
    """The validated content of a judge's file."""

    endpoint: str = Field(description="An OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`")
    model: str = Field(min_length=1, description="The model's name on that server")
    rubric: str = Field(min_length=1, description="What the judge should look for")
    scale: tuple[float, float] = Field((1.0, 10.0), description="The worst and the best score")
    temperature: float | None = Field(0.0, ge=0, description="null leaves it to the server")
    max_tokens: int | None = Field(None, ge=1, description="Longest reply, reasoning included; null is the server's")
    max_completion_tokens: int | None = Field(None, ge=1, description="The same, under OpenAI's and Azure's name")
    max_unreadable: float = Field(0.25, ge=0, le=1, description="Share of unreadable verdicts that stops a stage")
    request: dict[str, JsonValue] = Field({}, description="More keys for the body of each request")

    @property
    def url(self) -> str:
        """Return the URL of the chat completions route, whether or not `endpoint` already ends with it."""
        parts = urlsplit(self.endpoint)
        base = parts.path.rstrip("/").removesuffix("/chat/completions")
        return parts._replace(path=f"{base}/chat/completions").geturl()

    @property
    def body(self) -> dict[str, JsonValue]:
        """Return the body of each request, without its messages."""
        body = self.model_dump(include={"model", "temperature", "max_tokens", "max_completion_tokens"})
        body.update(self.request)
        return {key: value for key, value in body.items() if value is not None}

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        parts = urlsplit(self.endpoint)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("endpoint must be a URL that starts with http:// or https://")

        worst, best = self.scale
        if worst >= best:
            raise ValueError("scale must be the worst score and then a higher best one, such as [1, 10]")
        if self.max_tokens and self.max_completion_tokens:
            raise ValueError("max_tokens and max_completion_tokens are one limit, so give only one of them")
        return self


def load_judge(root: Path, source: str) -> JudgeFile:
    """Read and validate the judge's file at `source`, a path relative to the workspace."""
    path = root / Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"Cannot load the judge {source} (there is no such file).")

    document = read_yaml(path)
    known_keys = JudgeFile.model_fields
    for key in document:
        if key not in known_keys:
            raise InputError(f"{source}: unknown key {key}. A judge's file takes {', '.join(known_keys)}.")
    return validate(JudgeFile, document, source)
