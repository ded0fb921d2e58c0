"""Limits the nesting and the aliases of YAML, so that a small file cannot exhaust memory. Real files stay far below."""

from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

MAX_NESTING = 64
#: What all the aliases of a document may repeat. A value counts as one, and so does each of its characters.
MAX_REPEATED = 100_000

TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
TOO_REPETITIVE = f"its aliases repeat more than the limit of {MAX_REPEATED:,} values and characters"


class LimitError(MarkedYAMLError):
    """A document is beyond a limit. Its `problem` says which, and quotes nothing of the document."""


class _Extent(NamedTuple):
    """How large a node would be with its aliases written out."""

    size: int
    depth: int


#: The extent of a node that contains an alias of itself.
_ENDLESS = _Extent(size=0, depth=MAX_NESTING + 1)


class _LimitedComposer(Composer):
    """Builds ruamel's tree of nodes, and raises `LimitError` as soon as it is beyond a limit."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._level = 0
        self._repeated = 0
        #: The extent of each finished node, by its id.
        self._extents: dict[int, _Extent] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Build the next node, and check it against the limits."""
        event = self.parser.peek_event()
        if self._level > MAX_NESTING:
            raise LimitError(problem=TOO_DEEP, problem_mark=event.start_mark)

        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1

        if isinstance(event, AliasEvent):
            self._count_alias(node, event)
        else:
            self._extents[id(node)] = self._measure(node)
        return node

    def _count_alias(self, target: Node, event: AliasEvent) -> None:
        extent = self._extents.get(id(target), _ENDLESS)  # if the target is unfinished, the alias is inside it
        self._repeated += extent.size
        if self._level + extent.depth > MAX_NESTING:
            raise LimitError(problem=TOO_DEEP, problem_mark=event.start_mark)
        if self._repeated > MAX_REPEATED:
            raise LimitError(problem=TOO_REPETITIVE, problem_mark=event.start_mark)

    def _measure(self, node: Node) -> _Extent:
        if isinstance(node, ScalarNode):
            return _Extent(size=1 + len(node.value), depth=0)

        children = node.value
        if isinstance(node, MappingNode):
            children = []
            for key, value in node.value:
                children += [key, value]

        extents = [self._extents[id(child)] for child in children]
        size = sum(extent.size for extent in extents)
        depth = max((extent.depth for extent in extents), default=0)
        return _Extent(size + 1, depth + 1)


def limited_yaml(kind: str) -> YAML:
    """Make a parser of ruamel's type `kind` that raises `LimitError`. All YAML is read through one of these."""
    yaml = YAML(typ=kind, pure=True)
    yaml.Composer = _LimitedComposer
    return yaml


def is_too_deep(value: Any, above: int) -> bool:
    """Return whether a value would exceed the nesting limit if it stood `above` levels down in a document."""
    level = [value]
    for _ in range(MAX_NESTING + 1 - above):
        # By id, so that a container that is shared many times is opened once.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return False

        level = []
        for container in containers.values():
            if isinstance(container, dict):
                level.extend(container.values())
            else:
                level.extend(container)
    return True
