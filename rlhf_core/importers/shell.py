"""The commands that a script would start if it were given no arguments. Nothing is run, and no environment is read."""

import fnmatch
import operator
import re
from dataclasses import dataclass, field

from ..errors import InputError
from .credentials import names_a_secret
from .other_files import WHAT_IS_READ
from .shell_syntax import (
    ASSIGNMENT,
    Branch,
    Case,
    Loop,
    Node,
    ShellBlock,
    ShellFunction,
    ShellSyntaxError,
    Simple,
    parse,
    tokenise,
)
from .shell_words import (
    COMMAND_OUTPUT,
    MAX_VALUE_CHARS,
    Variables,
    expand_text,
    expand_word,
    expand_words,
    open_names,
    open_variable,
    without_open,
)

MAX_STEPS = 5_000
MAX_EXPANDED_CHARS = 4 * MAX_VALUE_CHARS
DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
TESTS = ("[", "[[", "test")
COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}


@dataclass(frozen=True)
class Command:
    words: list[str]
    line: int
    environment: dict[str, str]
    folder: str
    """Where the last `cd` went."""
    reached: bool
    """False in a branch that the script's own conditions rule out."""


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    exported: list[str] = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)
    files: dict[str, str] = field(default_factory=dict)
    """What the script would write with `cat > name <<EOF`."""
    taken_as_unset: list[str] = field(default_factory=list)
    """Open variables that a condition depends on."""
    loops: list[str] = field(default_factory=list)
    """Variables that a loop gives several values, of which only the first was followed."""


def _test(words: list[str]) -> bool | None:
    """The outcome of `[ words ]`; None where it depends on files or on other programs."""
    for joiners, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := next((at for at, word in enumerate(words) if word in joiners), 0):
            outcomes = {_test(words[:at]), _test(words[at + 1 :])}
            return decisive if decisive in outcomes else None if None in outcomes else not decisive
    if any(COMMAND_OUTPUT in open_names(word) for word in words):
        return None
    match [without_open(word) for word in words]:
        case ["!", *_]:
            outcome = _test(words[1:])
            return None if outcome is None else not outcome
        case ["-z", value]:
            return not value
        case ["-n", value] | [value]:
            return bool(value)
        case [left, "=" | "==" | "!=" as sign, right]:
            return fnmatch.fnmatchcase(left, right) != (sign == "!=")
        case [left, sign, right] if sign in COMPARISONS and re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}"):
            return bool(COMPARISONS[sign](int(left), int(right)))
    return None


class _Reader:
    def __init__(self) -> None:
        self.script = Script()
        self.variables: Variables = {"#": ["0"]}
        self.functions: dict[str, Node] = {}
        self.calling: set[str] = set()
        self.folder = ""
        self.reached = True
        self.steps = self.chars = 0

    def follow(self, node: Node | None) -> bool | None:
        """Trace a node, recording its commands and assignments. Returns whether it succeeds, or None if unknown."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise InputError(f"it takes more than {MAX_STEPS:,} steps to follow. Import the launch command alone.")
        match node:
            case Simple():
                return self._simple(node)
            case ShellBlock(nodes):
                outcomes = [self.follow(inner) for inner in nodes]
                return outcomes[-1] if outcomes else True
            case Branch():
                return self._branch(node)
            case Case(word, arms):
                value, matched = without_open(self._operand(word)), False
                for patterns, body in arms:
                    globs = [expand_word(pattern, self.variables) for pattern in patterns]
                    if not matched and any(fnmatch.fnmatchcase(value, glob) for glob in globs):
                        matched = True
                        self.follow(body)
                    else:
                        self._aside(body, reached=False)
            case Loop(name, words, body):
                values = self._expand(words)
                self.variables[name] = values[:1] or [open_variable(name)]
                before = len(self.script.commands)
                self.follow(body)
                if len(values) > 1 and len(self.script.commands) > before:
                    self.script.loops.append(name)
            case ShellFunction(name, body):
                self.functions[name] = body
        return None

    def _aside(self, node: Node | None, reached: bool) -> Variables:
        """Follow a branch without keeping its assignments, which are returned."""
        before = self.variables, self.reached
        self.variables, self.reached = dict(self.variables), self.reached and reached
        self.follow(node)
        after = self.variables
        self.variables, self.reached = before
        return after

    def _branch(self, node: Branch) -> bool | None:
        outcome = self.follow(node.condition)
        is_test = isinstance(node.condition, Simple) and any(word in TESTS for word in node.condition.words[:1])
        if outcome is None and node.chained and not is_test:
            outcome = True  # In `conda activate env && python ...`, the first program is meant to succeed.
        if outcome is None:
            one, other = self._aside(node.then, reached=True), self._aside(node.otherwise, reached=True)
            for name in one.keys() | other.keys():
                self.variables[name] = one[name] if one.get(name) == other.get(name) else [open_variable(name)]
            return None
        taken, skipped = (node.then, node.otherwise) if outcome else (node.otherwise, node.then)
        self._aside(skipped, reached=False)
        return self.follow(taken) if taken else outcome

    def _spend(self, words: list[str]) -> list[str]:
        self.chars += sum(len(word) + 1 for word in words)
        if self.chars > MAX_EXPANDED_CHARS:
            raise InputError(f"its variables expand to more than {MAX_EXPANDED_CHARS:,} characters.")
        return words

    def _expand(self, words: list[str]) -> list[str]:
        return [part for word in words for part in self._spend(expand_words(word, self.variables))]

    def _operand(self, word: str) -> str:
        value = self._spend([expand_word(word, self.variables)])[0]
        if self.reached:
            self.script.taken_as_unset += [name for name in open_names(value) if name != COMMAND_OUTPUT]
        return value

    def _assign(self, name: str, appends: str, source: str) -> None:
        before = self.variables.get(name, []) if appends else []
        if source.startswith("(") and source.endswith(")"):
            items = before + self._expand([token.text for token in tokenise(source[1:-1]) if token.is_word])
        else:
            value = "".join(before) + expand_word(source, self.variables)
            nameless = [inner for inner in open_names(value) if inner.isdecimal() or inner == COMMAND_OUTPUT]
            for inner in nameless:
                # `MODEL=$1` is better reported as MODEL than as 1.
                value = value.replace(open_variable(inner), open_variable(name))
            items = self._spend([value])
        self.variables[name] = items
        if names_a_secret(name):
            self.script.secrets.update(items)

    def _simple(self, node: Simple) -> bool | None:
        words = list(node.words)
        declares = words.pop(0) if words and words[0] in DECLARATIONS else None
        before, assigned = dict(self.variables), []
        while words and ((found := ASSIGNMENT.fullmatch(words[0])) or declares):
            if found:
                self._assign(*found.groups())
                assigned.append(found[1])
            words.pop(0)
        if words or declares == "export":
            self.script.exported += assigned
        if not words:
            return True
        environment = {name: " ".join(items) for name, items in self.variables.items() if name.isupper()}
        self.variables = before
        if words[0] in TESTS:
            return _test([self._operand(word) for word in words[1:] if word not in ("]", "]]")])
        return self._start(node, self._expand(words), environment)

    def _start(self, node: Simple, words: list[str], environment: dict[str, str]) -> bool | None:
        body = node.heredoc.body if node.heredoc else ""
        if node.heredoc and node.heredoc.expands and words[:1] in (["read"], ["cat"]):
            body = self._spend([expand_text(body, self.variables)])[0]
        match words:
            case ["cat"] if node.heredoc and node.output:
                self.script.files[expand_word(node.output, self.variables)] = body
            case [] | [":" | "true" | "echo" | "printf" | "cat", *_]:
                return True
            case ["false"]:
                return False
            case ["cd", *folder]:
                self.folder = "".join(folder)
                return True
            case ["read", *_, name] if node.heredoc:
                self.variables[name] = [body]
            case ["unset", *names]:
                self.variables.update({name: [""] for name in names})
            case ["eval", *rest]:
                self._nested(" ".join(rest), node.line)
            case [name, *arguments] if name in self.functions:
                self._call(name, arguments)
            case [*_, option, inner] if re.fullmatch(r"-[a-z]*c", option) and " " in inner:
                self._nested(inner, node.line)
            case _:
                self.script.commands.append(Command(words, node.line, environment, self.folder, self.reached))
        return None

    def _nested(self, text: str, line: int) -> None:
        try:
            self.follow(parse(text, line))
        except ShellSyntaxError:
            return  # The argument of `-c` may be Python, or anything else.

    def _call(self, name: str, arguments: list[str]) -> None:
        if name in self.calling:
            return
        outer = {key: value for key, value in self.variables.items() if key.isdecimal() or key in "@#"}
        inner = {key: value for key, value in self.variables.items() if key not in outer}
        positions = {str(position): [argument] for position, argument in enumerate(arguments, 1)}
        self.variables = inner | positions | {"@": arguments, "#": [str(len(arguments))]}
        self.calling.add(name)
        self.follow(self.functions[name])
        self.calling.remove(name)
        self.variables = {key: value for key, value in self.variables.items() if key not in (*positions, "@")} | outer


def read_script(text: str) -> Script:
    reader = _Reader()
    try:
        nodes = parse(text)
    except ShellSyntaxError as error:
        raise ShellSyntaxError(f"{error} It was read as a shell script. {WHAT_IS_READ}.") from None
    reader.follow(nodes)
    return reader.script
