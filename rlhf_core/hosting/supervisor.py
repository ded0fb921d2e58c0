"""Keeps an engine running for the backend: it restarts one that has died, and replaces it when the champion changes."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..errors import RlhfError, RunError
from ..runtime.events import Reporter
from ..runtime.threads import in_background
from .backend import HostBackend
from .champion import Champion
from .devices import Devices, Gpus
from .engine import Engine
from .served_models import ServedModel

POLL_SECONDS = 1.0
#: The pause before a champion that could not be served is tried again.
RETRY_SECONDS = 300.0
#: The pause before a model that has served is loaded again, after an attempt has failed.
RELOAD_SECONDS = 5.0


@dataclass
class Following:
    """How a host learns of a new champion. Both functions block, and may raise an `RlhfError`."""

    read: Callable[[], Champion]
    open: Callable[[Champion], ServedModel]
    #: The champion that is being served.
    served: Champion
    #: The last one that could not be served, and when it is tried again.
    failed: Champion | None = None
    retry_at: float = 0.0

    def is_due(self, champion: Champion) -> bool:
        """Return whether the host should change to this champion now."""
        if champion != self.failed:
            self.failed = None
        if champion == self.served:
            return False
        return self.failed is None or time.monotonic() >= self.retry_at


@dataclass
class Supervisor:
    """Owns a host's engines. `run` is a task in the server's event loop."""

    backend: HostBackend
    make_engine: Callable[[ServedModel, Gpus], Engine]
    devices: Devices
    report: Reporter
    #: How often a model that has served is loaded again in vain, before the host gives up.
    max_restarts: int
    #: None if the host serves one model for good.
    following: Following | None = None

    def __post_init__(self) -> None:
        self._engines: list[Engine] = []
        self._retiring: asyncio.Task[None] | None = None

    async def run(self, gpus: Gpus) -> None:
        """Serve the backend's model on these GPUs until cancelled. Raises an `RlhfError` once it cannot."""
        try:
            self.devices.keep(gpus, self.backend.model.plan.needs)
            self._serve(await self._load(self.backend.model, gpus))
            self.devices.end_turn()
            while True:
                await asyncio.sleep(POLL_SECONDS)
                if self.engine.failure:
                    await self._restart()
                elif self.following and self._may_change_model:
                    await self._follow(self.following)
        finally:
            self.backend.give_up()
            if self._retiring:
                self._retiring.cancel()
            for engine in list(self._engines):
                await self._stop(engine)

    @property
    def _may_change_model(self) -> bool:
        is_retiring = self._retiring is not None and not self._retiring.done()
        return not is_retiring and not self.backend.is_closed

    async def _load(self, model: ServedModel, gpus: Gpus) -> Engine:
        engine = self.make_engine(model, gpus)
        self._engines.append(engine)
        try:
            await engine.load()
        except Exception:
            await self._stop(engine)
            raise
        return engine

    async def _stop(self, engine: Engine) -> None:
        await engine.stop()
        self._engines.remove(engine)

    def _serve(self, engine: Engine) -> None:
        self.engine = engine
        self.backend.use(engine)
        self.report.note(f"Serving {engine.model.name}, with {engine.model.plan.summary}.")

    async def _restart(self) -> None:
        self.backend.hold()
        name = self.engine.model.name
        self.report.warn(f"The engine of {name} has ended, and is started again. {self.engine.failure}")
        await self._stop(self.engine)
        await self._load_again()

    async def _load_again(self) -> None:
        """Load the model that was last served, whose engine has ended."""
        model = self.engine.model
        for attempts_left in range(self.max_restarts, -1, -1):
            try:
                self._serve(await self._load(model, self.engine.gpus))
                return
            except (RlhfError, OSError) as error:
                if not attempts_left:
                    raise RunError(f"The host stops, because it cannot load {model.name} again. {error}") from None
                self.report.warn(str(error))
                await asyncio.sleep(RELOAD_SECONDS)

    async def _follow(self, following: Following) -> None:
        """Change to the champion, if it is another model. Whatever goes wrong, the present one is still served."""
        present = self.engine.model.name
        try:
            champion = await asyncio.to_thread(following.read)
        except (RlhfError, OSError) as error:
            self.report.warn_once(str(error), f"Still serving {present}, since the champion is not known. {error}")
            return
        if not following.is_due(champion):
            return

        self.report.note(f"The champion is now {champion.name}.")
        following.failed = champion
        following.retry_at = math.inf
        model = None
        try:
            model = await asyncio.wrap_future(in_background(partial(following.open, champion)))
            await self._change_to(model)
            following.served = champion
        except Exception as error:  # also a library's, from reading a damaged model
            if model:
                model.discard()
            self.report.warn(f"Still serving {present}, in place of the champion, {champion.name}. {error}")
            if self.engine in self._engines:
                following.retry_at = time.monotonic() + RETRY_SECONDS
            else:  # it made way for the champion. Each further attempt would hold up the requests again
                await self._load_again()

    async def _change_to(self, model: ServedModel) -> None:
        gpus = await asyncio.to_thread(self.devices.take_beside, model.plan.needs, self.engine.gpus)
        if gpus is not None:
            await self._load_beside(model, gpus)
        elif model.plan.needs.gpus <= len(self.engine.gpus):
            await self._load_in_place(model)
        else:
            raise RunError(f"It needs {model.plan.needs.gpus} GPUs, and so many are not free.")

    async def _load_beside(self, model: ServedModel, gpus: Gpus) -> None:
        """Load a model while the old one serves. The old one then finishes its replies."""
        old = self.engine
        try:
            self._serve(await self._load(model, gpus))
        except BaseException:
            self.devices.end_turn()
            raise
        self._retiring = asyncio.create_task(self._retire(old))

    async def _retire(self, old: Engine) -> None:
        await old.drain()
        await self._stop(old)
        old.model.discard()
        try:
            self.devices.keep(self.engine.gpus, self.engine.model.plan.needs)
        finally:
            self.devices.end_turn()

    async def _load_in_place(self, model: ServedModel) -> None:
        """Hold new requests, let the old model finish its replies, and load the new one into its memory."""
        old = self.engine
        self.report.note(f"There is no room for it beside {old.model.name}, so new requests wait until it has loaded.")
        self.backend.hold()
        await old.drain()
        await self._stop(old)

        gpus = old.gpus[: model.plan.needs.gpus]
        self.devices.keep(old.gpus, model.plan.needs)
        self._serve(await self._load(model, gpus))
        old.model.discard()
