"""Lists the commands that a script would start if it were given no arguments.

Nothing is run, and no environment is read. The outcome of a command or a condition is True, False, or None if it
cannot be known without running something.
"""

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
    ForLoop,
    Node,
    ShellBlock,
    ShellFunction,
    ShellSyntaxError,
    SimpleCommand,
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
INTEGER = re.compile(r"-?\d{1,18}")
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
    """A program that the script would start, with its words expanded."""

    words: list[str]
    line: int
    environment: dict[str, str]
    #: Where the last `cd` went.
    folder: str
    #: False in a branch that the script's own conditions rule out.
    reached: bool


@dataclass
class Script:
    """All that was learnt from following a script."""

    commands: list[Command] = field(default_factory=list)
    #: The names of the environment variables that it sets.
    exported: list[str] = field(default_factory=list)
    #: The values of the variables that are named like a secret.
    secrets: set[str] = field(default_factory=set)
    #: What the script would write with `cat > name <<EOF`, by name.
    files: dict[str, str] = field(default_factory=dict)
    #: Open variables that a condition depends on.
    taken_as_unset: list[str] = field(default_factory=list)
    #: Variables that a loop gives several values, of which only the first was followed.
    loops: list[str] = field(default_factory=list)


def read_script(text: str) -> Script:
    """Parse a script and follow it from its first line."""
    try:
        tree = parse(text)
    except ShellSyntaxError as error:
        raise ShellSyntaxError(f"{error} It was read as a shell script. {WHAT_IS_READ}.") from None

    reader = _ScriptReader()
    reader.follow(tree)
    return reader.script


def _outcomes_around(words: list[str], operators: tuple[str, str]) -> set[bool | None]:
    """Evaluate both sides of the first of these operators. The set is empty if none joins two tests."""
    positions = [position for position, word in enumerate(words) if word in operators]
    if not positions or positions[0] == 0:
        return set()
    split = positions[0]
    return {_evaluate_test(words[:split]), _evaluate_test(words[split + 1 :])}


def _evaluate_test(words: list[str]) -> bool | None:
    """Return the outcome of `[ words ]`, or None if it depends on files or on other programs."""
    alternatives = _outcomes_around(words, ("||", "-o"))
    if True in alternatives:
        return True
    if None in alternatives:
        return None
    if alternatives:
        return False

    requirements = _outcomes_around(words, ("&&", "-a"))
    if False in requirements:
        return False
    if None in requirements:
        return None
    if requirements:
        return True

    if any(COMMAND_OUTPUT in open_names(word) for word in words):
        return None
    match [without_open(word) for word in words]:
        case ["!", *_]:
            outcome = _evaluate_test(words[1:])
            return None if outcome is None else not outcome
        case ["-z", value]:
            return not value
        case ["-n", value] | [value]:
            return bool(value)
        case [left, "=" | "==", right]:
            return fnmatch.fnmatchcase(left, right)
        case [left, "!=", right]:
            return not fnmatch.fnmatchcase(left, right)
        case [left, sign, right] if sign in COMPARISONS and INTEGER.fullmatch(left) and INTEGER.fullmatch(right):
            return bool(COMPARISONS[sign](int(left), int(right)))
    return None


def _is_test(node: Node) -> bool:
    return isinstance(node, SimpleCommand) and bool(node.words) and node.words[0] in TESTS


class _ScriptReader:
    """Walks through a script's tree as a shell would, keeping track of its variables, functions and folder."""

    def __init__(self) -> None:
        self.script = Script()
        self.variables: Variables = {"#": ["0"]}
        self.functions: dict[str, Node] = {}
        #: The functions that are being followed now. Recursion is not followed.
        self.active_functions: set[str] = set()
        self.folder = ""
        self.reached = True
        # The work so far, which is limited so that a small script cannot take for ever.
        self.steps = 0
        self.expanded_chars = 0

    def follow(self, node: Node | None) -> bool | None:
        """Record a node's commands and assignments, and return its outcome."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise InputError(f"it takes more than {MAX_STEPS:,} steps to follow. Import the launch command alone.")

        match node:
            case SimpleCommand():
                return self._follow_command(node)
            case ShellBlock():
                outcome: bool | None = True
                for inner in node.nodes:
                    outcome = self.follow(inner)
                return outcome
            case Branch():
                return self._follow_branch(node)
            case Case():
                self._follow_case(node)
            case ForLoop():
                self._follow_loop(node)
            case ShellFunction():
                self.functions[node.name] = node.body
        return None

    def _follow_apart(self, node: Node | None, reached: bool) -> Variables:
        """Follow a branch on a copy of the variables, and return that copy. Its commands are still recorded."""
        outer_variables = self.variables
        outer_reached = self.reached
        self.variables = dict(outer_variables)
        self.reached = outer_reached and reached

        self.follow(node)

        inner_variables = self.variables
        self.variables = outer_variables
        self.reached = outer_reached
        return inner_variables

    def _follow_branch(self, node: Branch) -> bool | None:
        outcome = self.follow(node.condition)
        if outcome is None and node.chained and not _is_test(node.condition):
            outcome = True  # In `conda activate env && python ...`, the first program is meant to succeed.
        if outcome is None:
            self._follow_both_sides(node)
            return None

        if outcome:
            taken = node.then
            skipped = node.otherwise
        else:
            taken = node.otherwise
            skipped = node.then

        self._follow_apart(skipped, reached=False)
        if taken is None:
            return outcome
        return self.follow(taken)

    def _follow_both_sides(self, node: Branch) -> None:
        """Follow a branch whose condition is unknown. A variable on which the sides disagree becomes open."""
        after_then = self._follow_apart(node.then, reached=True)
        after_otherwise = self._follow_apart(node.otherwise, reached=True)
        for name in after_then.keys() | after_otherwise.keys():
            if after_then.get(name) == after_otherwise.get(name):
                self.variables[name] = after_then[name]
            else:
                self.variables[name] = [open_variable(name)]

    def _follow_case(self, node: Case) -> None:
        value = without_open(self._expand_operand(node.word))
        has_matched = False
        for patterns, body in node.arms:
            globs = [expand_word(pattern, self.variables) for pattern in patterns]
            if not has_matched and any(fnmatch.fnmatchcase(value, glob) for glob in globs):
                has_matched = True
                self.follow(body)
            else:
                self._follow_apart(body, reached=False)

    def _follow_loop(self, node: ForLoop) -> None:
        """Follow a loop's body once, with its first value."""
        values = self._expand(node.words)
        self.variables[node.name] = values[:1] or [open_variable(node.name)]

        commands_before = len(self.script.commands)
        self.follow(node.body)
        starts_commands = len(self.script.commands) > commands_before
        if starts_commands and len(values) > 1:
            self.script.loops.append(node.name)

    def _follow_command(self, node: SimpleCommand) -> bool | None:
        """Follow a command's leading assignments, then its program if it has one."""
        words = list(node.words)
        declaration = None
        if words and words[0] in DECLARATIONS:
            declaration = words.pop(0)

        variables_before = dict(self.variables)
        assigned_names = []
        while words:
            assignment = ASSIGNMENT.fullmatch(words[0])
            if assignment:
                name, plus, source = assignment.groups()
                self._assign(name, source, appends=bool(plus))
                assigned_names.append(name)
            elif not declaration:  # the program; a declaration's other words are options and bare names
                break
            words.pop(0)

        if words or declaration == "export":
            self.script.exported += assigned_names
        if not words:
            return True

        # In `A=1 program`, the assignment holds for that program only.
        environment = {name: " ".join(items) for name, items in self.variables.items() if name.isupper()}
        self.variables = variables_before

        if words[0] in TESTS:
            operands = [self._expand_operand(word) for word in words[1:] if word not in ("]", "]]")]
            return _evaluate_test(operands)
        return self._follow_program(node, self._expand(words), environment)

    def _assign(self, name: str, source: str, appends: bool) -> None:
        old_items = []
        if appends:
            old_items = self.variables.get(name, [])

        if source.startswith("(") and source.endswith(")"):
            words = [token.text for token in tokenise(source[1:-1]) if token.is_word]
            items = old_items + self._expand(words)
        else:
            value = "".join(old_items) + expand_word(source, self.variables)
            # `MODEL=$1` is better reported as MODEL than as 1.
            for open_name in open_names(value):
                if open_name.isdecimal() or open_name == COMMAND_OUTPUT:
                    value = value.replace(open_variable(open_name), open_variable(name))
            items = [value]
            self._count_expanded(items)

        self.variables[name] = items
        if names_a_secret(name):
            self.script.secrets.update(items)

    def _follow_program(self, node: SimpleCommand, words: list[str], environment: dict[str, str]) -> bool | None:
        """Imitate the few built-in commands that matter. Record any other program, whose outcome is unknown."""
        body = self._heredoc_body(node, words)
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
                self._follow_text(" ".join(rest), node.line)
            case [name, *arguments] if name in self.functions:
                self._follow_function(name, arguments)
            case [*_, option, inner] if re.fullmatch(r"-[a-z]*c", option) and " " in inner:  # `bash -c "..."`
                self._follow_text(inner, node.line)
            case _:
                self.script.commands.append(Command(words, node.line, environment, self.folder, self.reached))
        return None

    def _heredoc_body(self, node: SimpleCommand, words: list[str]) -> str:
        """Return a command's here-document. It is expanded only for `read` and `cat`, since no other is used."""
        if not node.heredoc:
            return ""

        body = node.heredoc.body
        if node.heredoc.expands and words and words[0] in ("read", "cat"):
            body = expand_text(body, self.variables)
            self._count_expanded([body])
        return body

    def _follow_text(self, text: str, line: int) -> None:
        """Follow the script that `eval` or `bash -c` is given."""
        try:
            self.follow(parse(text, line))
        except ShellSyntaxError:
            return  # The argument of `-c` may be Python, or anything else.

    def _follow_function(self, name: str, arguments: list[str]) -> None:
        """Follow a function's body, with `$1`, `$@` and `$#` set to its arguments meanwhile."""
        if name in self.active_functions:
            return

        outer_arguments = {key: items for key, items in self.variables.items() if key.isdecimal() or key in "@#"}
        inner_arguments = {str(position): [argument] for position, argument in enumerate(arguments, 1)}
        inner_arguments["@"] = arguments
        inner_arguments["#"] = [str(len(arguments))]

        self._swap_variables(outer_arguments, inner_arguments)
        self.active_functions.add(name)
        self.follow(self.functions[name])
        self.active_functions.remove(name)
        self._swap_variables(inner_arguments, outer_arguments)

    def _swap_variables(self, removed: Variables, added: Variables) -> None:
        kept = {name: items for name, items in self.variables.items() if name not in removed}
        self.variables = kept | added

    def _expand(self, words: list[str]) -> list[str]:
        expanded = []
        for word in words:
            parts = expand_words(word, self.variables)
            self._count_expanded(parts)
            expanded += parts
        return expanded

    def _expand_operand(self, word: str) -> str:
        """Expand a word of a condition, and note the open variables that the condition depends on."""
        value = expand_word(word, self.variables)
        self._count_expanded([value])
        if self.reached:
            self.script.taken_as_unset += [name for name in open_names(value) if name != COMMAND_OUTPUT]
        return value

    def _count_expanded(self, words: list[str]) -> None:
        self.expanded_chars += sum(len(word) + 1 for word in words)
        if self.expanded_chars > MAX_EXPANDED_CHARS:
            raise InputError(f"its variables expand to more than {MAX_EXPANDED_CHARS:,} characters.")
