"""Parses a shell script into a tree of commands, whose words are not expanded yet.

Written by hand because `shlex` knows no variables, here-documents or `if`, and tree-sitter-bash 0.25 silently splits
a word such as `$ROOT/$MODEL-$DATE/out` in two.
"""

import re
from dataclasses import dataclass, field

from ..errors import InputError

#: Each quote, substitution and bracket, and the character that closes it.
CLOSERS = {"$(": ")", "${": "}", "(": ")", "$'": "'", "'": "'", '"': '"', "`": "`"}
OPENER = re.compile(r"""\$[({']|['"`]""")
#: Spaces, line continuations and comments, but no line end. It matches everywhere, if only the empty text.
BLANK = re.compile(r"(?:[^\S\n]|\\\n|#[^\n]*)*")
OPERATOR = re.compile(r"&&|\|\||;;&?|\|&|[;&|()\n]")
REDIRECT = re.compile(r"\d*(?:<<<|<<-?|&>>?|[<>]&|>>|>\||[<>])")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
WORD_END = ";&|()<>"


class ShellSyntaxError(InputError):
    """Text that a shell would refuse too."""


@dataclass
class Heredoc:
    """A here-document: the lines between `<<EOF` and `EOF`."""

    delimiter: str
    #: Whether variables in the body are expanded. Quoting the delimiter turns that off.
    expands: bool
    body: str = ""


@dataclass
class ShellToken:
    """A word or an operator."""

    text: str
    line: int
    is_word: bool = True
    heredoc: Heredoc | None = None
    #: Whether the word is the file after `>`.
    is_output: bool = False


@dataclass
class SimpleCommand:
    """One program with its arguments, or only assignments."""

    line: int
    words: list[str] = field(default_factory=list)
    heredoc: Heredoc | None = None
    #: The file after `>`.
    output: str = ""


@dataclass
class ShellBlock:
    """Commands that run one after another."""

    nodes: list["Node"]


@dataclass
class Branch:
    """A conditional: `if`, `a && b`, `a || b`, or one pass of `while`."""

    condition: "Node"
    then: "Node | None"
    otherwise: "Node | None"
    #: Whether it was written with `&&` or `||`.
    chained: bool = False


@dataclass
class Case:
    """A `case` statement. Each arm is its patterns and its body."""

    word: str
    arms: list[tuple[list[str], ShellBlock]]


@dataclass
class ForLoop:
    """A loop `for name in words`."""

    name: str
    words: list[str]
    body: ShellBlock


@dataclass
class ShellFunction:
    """The definition of a function."""

    name: str
    body: "Node"


Node = SimpleCommand | ShellBlock | Branch | Case | ForLoop | ShellFunction


def parse(text: str, line: int = 1) -> ShellBlock:
    """Parse a script. `line` is the number of its first line."""
    return _Parser(tokenise(text, line)).block()


def tokenise(text: str, line: int = 1) -> list[ShellToken]:
    """Split a script into words and operators, without comments or redirections other than here-documents and `>`."""
    return _Lexer(text, line).run()


def construct_end(text: str, start: int, opener: str) -> int:
    """Return the index after the quote, substitution or bracket that `opener` opens at `start`."""
    closer = CLOSERS[opener]
    at = start + len(opener)
    while at < len(text):
        char = text[at]
        if char == closer:
            return at + 1

        inner = OPENER.match(text, at)
        if inner and opener == '"' and inner[0].endswith("'"):
            inner = None  # between double quotes, a single quote is an ordinary character

        if char == "\\" and opener != "'":
            at += 2
        elif closer in "'`":  # nothing nests inside these
            at += 1
        elif inner:
            at = construct_end(text, at, inner[0])
        elif closer == ")" and char == "(":
            at = construct_end(text, at, "(")
        elif opener == "(" and char == "#" and text[at - 1].isspace():  # a comment inside an array
            at = _line_end(text, at)
        else:
            at += 1

    line = text.count("\n", 0, start) + 1
    raise ShellSyntaxError(f"line {line}: the {opener} that opens here is never closed.")


def _line_end(text: str, at: int) -> int:
    end = text.find("\n", at)
    if end < 0:
        return len(text)
    return end


def _word_end(text: str, start: int) -> int:
    """Return the index after the word that begins at `start`."""
    at = start
    while at < len(text):
        char = text[at]
        opener = OPENER.match(text, at)
        if char == "\\":
            at += 2
        elif opener:
            at = construct_end(text, at, opener[0])
        elif char == "(" and at > start and text[at - 1] == "=":  # an array: `NAME=(a b)`
            at = construct_end(text, at, "(")
        elif char.isspace() or char in WORD_END:
            break
        else:
            at += 1
    return min(at, len(text))


class _Lexer:
    """Walks through a script once, and collects its tokens."""

    def __init__(self, text: str, line: int) -> None:
        self.text = text
        self.at = 0
        self.line = line
        self.tokens: list[ShellToken] = []
        #: The redirection that the next word belongs to, such as `>`.
        self.redirect = ""
        #: Whether this is inside `[[ ... ]]`, where operators are words.
        self.in_test = False
        #: The here-documents whose bodies begin after the current line.
        self.open_heredocs: list[Heredoc] = []

    def run(self) -> list[ShellToken]:
        """Return all tokens."""
        previous_start = 0
        while True:
            blank = BLANK.match(self.text, self.at)
            if not blank or blank.end() == len(self.text):
                return self.tokens

            self.at = blank.end()
            self.line += self.text.count("\n", previous_start, self.at)
            previous_start = self.at
            self._read_token()

    def _read_token(self) -> None:
        redirect = REDIRECT.match(self.text, self.at)
        operator = OPERATOR.match(self.text, self.at)
        if self.text.startswith(("((", "<(", ">("), self.at):
            self._read_bracketed_word()
        elif redirect:
            self.redirect = redirect[0]
            self.at = redirect.end()
            return
        elif operator:
            self._read_operator(operator[0])
        else:
            self._read_word()
        self.redirect = ""

    def _read_bracketed_word(self) -> None:
        """Read arithmetic or a process substitution as one word."""
        end = construct_end(self.text, self.text.index("(", self.at), "(")
        self.tokens.append(ShellToken(self.text[self.at : end], self.line))
        self.at = end

    def _read_operator(self, operator: str) -> None:
        self.tokens.append(ShellToken(operator, self.line, is_word=self.in_test))
        self.at += len(operator)
        if operator == "\n":
            while self.open_heredocs:
                self._read_heredoc_body(self.open_heredocs.pop(0))

    def _read_heredoc_body(self, heredoc: Heredoc) -> None:
        last_line = re.compile(rf"^[ \t]*{re.escape(heredoc.delimiter)}[ \t]*$", re.MULTILINE)
        end = last_line.search(self.text, self.at)
        if end:
            heredoc.body = self.text[self.at : end.start()]
            self.at = end.end()
        else:
            heredoc.body = self.text[self.at :]
            self.at = len(self.text)

    def _read_word(self) -> None:
        end = _word_end(self.text, self.at)
        word = self.text[self.at : end]
        self.at = end

        if self.redirect in ("<<", "<<-"):
            delimiter = re.sub(r"""['"\\]""", "", word)
            heredoc = Heredoc(delimiter, expands=delimiter == word)
            self.open_heredocs.append(heredoc)
            self.tokens.append(ShellToken("", self.line, heredoc=heredoc))
        elif self.redirect == ">":
            self.tokens.append(ShellToken(word, self.line, is_output=True))
        elif not self.redirect:
            self.tokens.append(ShellToken(word, self.line))
            if word == "[[":
                self.in_test = True
            elif word == "]]":
                self.in_test = False


class _Parser:
    """Builds the tree by recursive descent. It is lenient: stray operators are skipped."""

    def __init__(self, tokens: list[ShellToken]) -> None:
        #: In reverse, so that `pop` takes the next one.
        self.tokens = tokens[::-1]

    def _next_is(self, *texts: str) -> bool:
        return bool(self.tokens) and self.tokens[-1].text in texts

    def _next_is_word(self) -> bool:
        return bool(self.tokens) and self.tokens[-1].is_word

    def _accept(self, *texts: str) -> str | None:
        """Take the next token and return its text, if that is one of `texts`."""
        if not self._next_is(*texts):
            return None
        return self.tokens.pop().text

    def _skip(self, *texts: str) -> None:
        while self._accept(*texts):
            pass

    def _expect(self, text: str, opening: ShellToken) -> None:
        if not self._accept(text):
            raise ShellSyntaxError(f"line {opening.line}: the `{opening.text}` here has no `{text}`.")

    def _words(self) -> list[str]:
        words = []
        while self._next_is_word():
            words.append(self.tokens.pop().text)
        return words

    def block(self, *until: str) -> ShellBlock:
        """Parse commands up to one of the keywords `until`, which is not taken, or to the end."""
        nodes = []
        while self.tokens and not self._next_is(*until):
            if self._next_is_word() or self._next_is("("):
                nodes.append(self._chain())
            else:
                self.tokens.pop()
        return ShellBlock(nodes)

    def _chain(self) -> Node:
        """Parse commands that are joined by `&&` and `||`."""
        node = self._command()
        while operator := self._accept("&&", "||"):
            self._skip("\n")
            right = self._command()
            if operator == "&&":
                node = Branch(node, then=right, otherwise=None, chained=True)
            else:
                node = Branch(node, then=None, otherwise=right, chained=True)
        return node

    def _command(self) -> Node:
        if not self.tokens:
            return ShellBlock([])

        first = self.tokens[-1]
        if self._accept("if"):
            return self._if(first)
        if self._accept("case"):
            return self._case(first)
        if self._accept("for"):
            return self._for(first)
        if self._accept("while", "until"):
            return self._while(first)
        if self._accept("{"):
            return self._group(first, closer="}")
        if self._accept("("):
            return self._group(first, closer=")")

        has_keyword = self._accept("function")
        has_brackets = [token.text for token in self.tokens[-3:-1]] == [")", "("]  # `name ( )`, in reverse
        if self.tokens and (has_keyword or has_brackets):
            return self._function()
        return self._simple_command(first.line)

    def _simple_command(self, line: int) -> SimpleCommand:
        command = SimpleCommand(line)
        while self._next_is_word():
            token = self.tokens.pop()
            if token.heredoc:
                command.heredoc = token.heredoc
            elif token.is_output:
                command.output = token.text
            else:
                command.words.append(token.text)
        return command

    def _function(self) -> ShellFunction:
        name = self.tokens.pop().text
        if self._accept("("):
            self._accept(")")
        self._skip("\n")
        return ShellFunction(name, self._command())

    def _group(self, opening: ShellToken, closer: str) -> ShellBlock:
        group = self.block(closer)
        self._expect(closer, opening)
        return group

    def _for(self, opening: ShellToken) -> ForLoop:
        words = self._words()  # the variable, `in`, and the values
        name = words[0] if words else ""
        return ForLoop(name, words[2:], self._loop_body(opening))

    def _while(self, opening: ShellToken) -> Branch:
        condition = self.block("do")
        body = self._loop_body(opening)
        if opening.text == "while":
            return Branch(condition, then=body, otherwise=None)
        return Branch(condition, then=None, otherwise=body)

    def _loop_body(self, opening: ShellToken) -> ShellBlock:
        self._skip(";", "\n")
        self._expect("do", opening)
        return self._group(opening, closer="done")

    def _if(self, opening: ShellToken) -> Branch:
        condition = self._group(opening, closer="then")
        then = self.block("elif", "else", "fi")
        if self._accept("elif"):
            return Branch(condition, then, self._if(opening))

        otherwise = None
        if self._accept("else"):
            otherwise = self.block("fi")
        self._expect("fi", opening)
        return Branch(condition, then, otherwise)

    def _case(self, opening: ShellToken) -> Case:
        word = self.tokens.pop().text if self.tokens else ""
        self._skip("in", "\n", "(")

        arms = []
        while self.tokens and not self._next_is("esac"):
            patterns = self._words()
            while self._accept("|"):
                patterns += self._words()
            self._expect(")", opening)

            body = self.block(";;", ";;&", "esac")
            arms.append((patterns, body))
            self._skip(";;", ";;&", "\n", "(")

        self._expect("esac", opening)
        return Case(word, arms)
