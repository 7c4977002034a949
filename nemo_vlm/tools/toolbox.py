"""Runs rollouts' tool calls and environments, on the one rank of a replica that does so."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import DataConfig
from nemo_vlm.config.tools import ZOOM, ToolSettings
from nemo_vlm.data.columns import RecordColumns
from nemo_vlm.data.conversation import Image, SampleError
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.tools.results import Parts, ToolResult, as_parts
from nemo_vlm.tools.spec import Tool, ToolSpec
from nemo_vlm.tools.threads import CallFailed, CallThread, event_loop
from nemo_vlm.tools.zoom import zoom

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Actor:
    """The thread that runs one rollout's calls, and that rollout's environment, if there is one."""

    thread: CallThread = field(default_factory=CallThread)
    environment: Any = None


class Toolbox:
    """Runs users' tools within their limits. A rollout's calls run in order, and rollouts at once.

    Args:
        spec: The tools.
        settings: Their limits.
        data: The limits of an image and of a prompt.
        rules: The model's media rules.
    """

    def __init__(
        self, spec: ToolSpec, settings: ToolSettings, data: DataConfig, rules: MediaRules
    ) -> None:
        self._spec, self._settings, self._data, self._rules = spec, settings, data, rules
        self._pool = ThreadPoolExecutor(settings.tool_concurrency)
        self._idle: list[Actor] = []
        self._reported: set[str] = set()
        event_loop()  # here, as threads that asked at the same time would each make one

    def acquire(self) -> Actor:
        """Returns an actor for one rollout. As in TRL, environments are reused."""
        return self._idle.pop() if self._idle else Actor()

    def release(self, actor: Actor) -> None:
        """Takes back an actor, unless a call that timed out might still change its environment."""
        if not actor.thread.timed_out:
            self._idle.append(actor)

    def build_environment(self, actor: Actor) -> None:
        """Gives the actor an environment unless it has one, or raises `SampleError`."""
        assert self._spec.make_environment
        if actor.environment is None:
            with _starting():
                actor.environment = self._call(actor, self._spec.make_environment)

    def reset(self, actor: Actor, record: RecordColumns) -> Parts:
        """Starts the actor's environment on a record. Returns its observation.

        Raises:
            SampleError: If the environment raises or takes too long.
        """
        parameters = inspect.signature(actor.environment.reset).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        names = (name for name in record.conversation.record if takes_all or name in parameters)
        # Each environment gets a copy, as it may draw on an image or change a list.
        columns = {name: copy.deepcopy(record.column(name)) for name in names}
        with _starting():
            observed = self._call(actor, partial(actor.environment.reset, **columns))
            return () if observed is None else self._parts(actor, observed, self._data.seq_length)

    def start(
        self, actor: Actor, calls: Sequence[Any], images: Sequence[Image], max_tokens: int
    ) -> Future[list[ToolResult]]:
        """Starts one turn's calls, and returns the future of their results. None of them raises.

        Args:
            actor: The rollout's actor.
            calls: The `tool_calls` of the turn's message.
            images: The prompt's images, for `zoom`.
            max_tokens: The room that is left for the results.
        """
        tools = {name: getattr(actor.environment, name) for name in self._spec.methods}
        tools |= self._spec.functions
        if ZOOM in self._settings.tools:
            tools[ZOOM] = partial(zoom, images, self._rules)
        return self._pool.submit(
            lambda: [self._result(actor, tools, call["function"], max_tokens) for call in calls]
        )

    def start_reward(self, actor: Actor) -> Future[Any]:
        """Starts the environment's `get_reward`. Its future raises a `UserError` if that fails.

        If an earlier call timed out, which can break an environment, a failure gives None instead.
        """
        may_be_broken = actor.thread.timed_out

        def reward() -> Any:
            try:
                return self._call(actor, actor.environment.get_reward)
            except CallFailed as failure:
                name = type(actor.environment).__name__
                message = f"{name}.get_reward failed: {_describe(failure)}"
                if not may_be_broken:
                    raise UserError(message) from None
                if "get_reward" not in self._reported:
                    self._reported.add("get_reward")
                    logger.warning("After a call timed out, %r. Such rollouts get None.", message)
                return None

        return self._pool.submit(reward)

    def _result(
        self, actor: Actor, tools: dict[str, Tool], call: dict[str, Any], max_tokens: int
    ) -> ToolResult:
        if (name := call["name"]) not in tools:
            return ToolResult.error(name, f"Tool {name} not found.")
        try:
            returned = self._call(actor, lambda: tools[name](**call["arguments"]))
            return ToolResult(name, self._parts(actor, returned, max_tokens))
        except CallFailed as failure:
            if name not in self._reported:
                self._reported.add(name)
                logger.warning(
                    "A call of %s failed (%r). The model gets the error as its result, and later "
                    "failures are only counted.",
                    *(name, _describe(failure)),
                )
            return ToolResult.error(name, str(failure))

    def _parts(self, actor: Actor, returned: Any, max_tokens: int) -> Parts:
        """Converts a result within the time limit, as `str` of it runs the user's code too."""
        return self._call(actor, partial(as_parts, returned, max_tokens, self._data.limits))

    def _call(self, actor: Actor, function: Callable[[], Any]) -> Any:
        return actor.thread.call(function, self._settings.tool_timeout)


@contextmanager
def _starting() -> Iterator[None]:
    """Turns an environment's failure to start into a `SampleError`."""
    try:
        yield
    except CallFailed as failure:
        raise SampleError(f"the environment did not start: {_describe(failure)}") from None


def _describe(failure: CallFailed) -> str:
    """Returns a failure's cause for the user, with the type of any exception."""
    kind = f"{type(failure.__cause__).__name__}: " if failure.__cause__ else ""
    return f"{kind}{failure!s:.300}"
