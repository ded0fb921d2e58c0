"""Limits on the YAML that is read, so that a small file cannot fill the machine. Each is far above real use."""

from typing import Any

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


class _LimitedComposer(Composer):
    """Measures each node as it would be with its aliases written out."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._level = self._repeated = 0
        #: The size and the depth of each finished node.
        self._measures: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        if self._level > MAX_NESTING:
            raise LimitError(problem=TOO_DEEP, problem_mark=event.start_mark)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if not isinstance(event, AliasEvent):
            self._measures[id(node)] = self._measure(node)
            return node
        size, depth = self._measures.get(id(node), (0, MAX_NESTING + 1))  # an unfinished node holds itself
        self._repeated += size
        if self._level + depth > MAX_NESTING:
            raise LimitError(problem=TOO_DEEP, problem_mark=event.start_mark)
        if self._repeated > MAX_REPEATED:
            raise LimitError(problem=TOO_REPETITIVE, problem_mark=event.start_mark)
        return node

    def _measure(self, node: Node) -> tuple[int, int]:
        if isinstance(node, ScalarNode):
            return 1 + len(node.value), 0
        children = [child for pair in node.value for child in pair] if isinstance(node, MappingNode) else node.value
        measures = [self._measures[id(child)] for child in children]
        return 1 + sum(size for size, _ in measures), 1 + max((depth for _, depth in measures), default=0)


def limited_yaml(kind: str) -> YAML:
    """Make a parser of ruamel's type `kind` that raises `LimitError`. All YAML is read through one of these."""
    yaml = YAML(typ=kind, pure=True)
    yaml.Composer = _LimitedComposer
    return yaml


def is_too_deep(value: Any, above: int) -> bool:
    """Whether a value that stands `above` levels down in a document would take it beyond the limit."""
    level = [value]
    for _ in range(MAX_NESTING + 1 - above):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True
