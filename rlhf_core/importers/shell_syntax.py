"""A shell script as a tree of commands, with its words still unexpanded.

Written by hand because `shlex` knows no variables, here-documents or `if`, and tree-sitter-bash 0.25 silently splits
a word such as `$ROOT/$MODEL-$DATE/out` in two.
"""

import re
from dataclasses import dataclass, field

from ..errors import InputError

CLOSERS = {"$(": ")", "${": "}", "(": ")", "$'": "'", "'": "'", '"': '"', "`": "`"}
OPENER = re.compile(r"""\$[({']|['"`]""")
BLANK = re.compile(r"(?:[^\S\n]|\\\n|#[^\n]*)*")
OPERATOR = re.compile(r"&&|\|\||;;&?|\|&|[;&|()\n]")
REDIRECT = re.compile(r"\d*(?:<<<|<<-?|&>>?|[<>]&|>>|>\||[<>])")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
WORD_END = ";&|()<>"


class ShellSyntaxError(InputError):
    """Text that a shell would refuse too."""


@dataclass
class Heredoc:
    delimiter: str
    expands: bool
    body: str = ""


@dataclass
class Token:
    text: str
    line: int
    is_word: bool = True
    heredoc: Heredoc | None = None
    is_output: bool = False


@dataclass
class Simple:
    line: int
    words: list[str] = field(default_factory=list)
    heredoc: Heredoc | None = None
    output: str = ""


@dataclass
class ShellBlock:
    nodes: list["Node"]


@dataclass
class Branch:
    """A conditional: `if`, `a && b`, `a || b`, or one pass of `while`."""

    condition: "Node"
    then: "Node | None"
    otherwise: "Node | None"
    chained: bool = False


@dataclass
class Case:
    word: str
    arms: list[tuple[list[str], ShellBlock]]


@dataclass
class Loop:
    name: str
    words: list[str]
    body: ShellBlock


@dataclass
class ShellFunction:
    name: str
    body: "Node"


Node = Simple | ShellBlock | Branch | Case | Loop | ShellFunction


def construct_end(text: str, start: int, opener: str) -> int:
    """The index after the quote, substitution or bracket that `opener` opens at `start`."""
    closer, at = CLOSERS[opener], start + len(opener)
    while at < len(text):
        char = text[at]
        if char == closer:
            return at + 1
        inner = OPENER.match(text, at)
        if char == "\\" and opener != "'":
            at += 2
        elif closer in "'`":
            at += 1
        elif inner and not (opener == '"' and inner[0].endswith("'")):
            at = construct_end(text, at, inner[0])
        elif closer == ")" and char == "(":
            at = construct_end(text, at, "(")
        elif opener == "(" and char == "#" and text[at - 1].isspace():
            at = _line_end(text, at)
        else:
            at += 1
    raise ShellSyntaxError(f"line {text.count(chr(10), 0, start) + 1}: the {opener} that opens here is never closed.")


def _line_end(text: str, at: int) -> int:
    end = text.find("\n", at)
    return len(text) if end < 0 else end


def _word_end(text: str, start: int) -> int:
    at = start
    while at < len(text):
        char = text[at]
        if char == "\\":
            at += 2
        elif opener := OPENER.match(text, at):
            at = construct_end(text, at, opener[0])
        elif char == "(" and at > start and text[at - 1] == "=":
            at = construct_end(text, at, "(")
        elif char.isspace() or char in WORD_END:
            break
        else:
            at += 1
    return min(at, len(text))


def _read_heredoc(text: str, at: int, heredoc: Heredoc) -> int:
    end = re.compile(rf"^[ \t]*{re.escape(heredoc.delimiter)}[ \t]*$", re.MULTILINE).search(text, at)
    heredoc.body = text[at : end.start() if end else len(text)]
    return end.end() if end else len(text)


def tokenise(text: str, line: int = 1) -> list[Token]:
    """Split a script into words and operators, without comments or redirections other than here-documents and `>`."""
    tokens: list[Token] = []
    waiting: list[Heredoc] = []
    at = counted = 0
    redirect, in_test = "", False
    while (blank := BLANK.match(text, at)) and blank.end() < len(text):
        at = blank.end()
        line += text.count("\n", counted, at)
        counted = at
        if text.startswith(("((", "<(", ">("), at):
            end = construct_end(text, text.index("(", at), "(")
            tokens.append(Token(text[at:end], line))
            at, redirect = end, ""
        elif found := REDIRECT.match(text, at):
            at, redirect = found.end(), found[0]
        elif found := OPERATOR.match(text, at):
            tokens.append(Token(found[0], line, is_word=in_test))
            at, redirect = found.end(), ""
            while found[0] == "\n" and waiting:
                at = _read_heredoc(text, at, waiting.pop(0))
        else:
            end = _word_end(text, at)
            word, at = text[at:end], end
            if redirect in ("<<", "<<-"):
                delimiter = re.sub(r"""['"\\]""", "", word)
                waiting.append(Heredoc(delimiter, expands=delimiter == word))
                tokens.append(Token("", line, heredoc=waiting[-1]))
            elif redirect == ">":
                tokens.append(Token(word, line, is_output=True))
            elif not redirect:
                tokens.append(Token(word, line))
                in_test = word == "[[" or (in_test and word != "]]")
            redirect = ""
    return tokens


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens[::-1]

    def _next_is(self, *texts: str) -> bool:
        return bool(self.tokens) and self.tokens[-1].text in texts

    def _accept(self, *texts: str) -> str | None:
        return self.tokens.pop().text if self._next_is(*texts) else None

    def _skip(self, *texts: str) -> None:
        while self._accept(*texts):
            pass

    def _expect(self, text: str, opening: Token) -> None:
        if not self._accept(text):
            raise ShellSyntaxError(f"line {opening.line}: the `{opening.text}` here has no `{text}`.")

    def _words(self) -> list[str]:
        words = []
        while self.tokens and self.tokens[-1].is_word:
            words.append(self.tokens.pop().text)
        return words

    def block(self, *until: str) -> ShellBlock:
        nodes = []
        while self.tokens and not self._next_is(*until):
            if self.tokens[-1].is_word or self._next_is("("):
                nodes.append(self._chain())
            else:
                self.tokens.pop()
        return ShellBlock(nodes)

    def _chain(self) -> Node:
        node = self._command()
        while operator := self._accept("&&", "||"):
            self._skip("\n")
            right = self._command()
            then, otherwise = (right, None) if operator == "&&" else (None, right)
            node = Branch(node, then, otherwise, chained=True)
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
            name, *words = self._words() or [""]
            return Loop(name, words[1:], self._body(first))
        if self._accept("while", "until"):
            condition, body = self.block("do"), self._body(first)
            return Branch(condition, body, None) if first.text == "while" else Branch(condition, None, body)
        if self._accept("{", "("):
            closer = "}" if first.text == "{" else ")"
            group = self.block(closer)
            self._expect(closer, first)
            return group
        if (self._accept("function") and self.tokens) or [token.text for token in self.tokens[-3:-1]] == [")", "("]:
            name = self.tokens.pop().text
            if self._accept("("):
                self._accept(")")
            self._skip("\n")
            return ShellFunction(name, self._command())
        command = Simple(first.line)
        while self.tokens and self.tokens[-1].is_word:
            token = self.tokens.pop()
            if token.heredoc:
                command.heredoc = token.heredoc
            elif token.is_output:
                command.output = token.text
            else:
                command.words.append(token.text)
        return command

    def _body(self, opening: Token) -> ShellBlock:
        self._skip(";", "\n")
        self._expect("do", opening)
        body = self.block("done")
        self._expect("done", opening)
        return body

    def _if(self, opening: Token) -> Branch:
        condition = self.block("then")
        self._expect("then", opening)
        then = self.block("elif", "else", "fi")
        if self._accept("elif"):
            return Branch(condition, then, self._if(opening))
        otherwise = self.block("fi") if self._accept("else") else None
        self._expect("fi", opening)
        return Branch(condition, then, otherwise)

    def _case(self, opening: Token) -> Case:
        case = Case(self.tokens.pop().text if self.tokens else "", [])
        self._skip("in", "\n", "(")
        while self.tokens and not self._next_is("esac"):
            patterns = self._words()
            while self._accept("|"):
                patterns += self._words()
            self._expect(")", opening)
            case.arms.append((patterns, self.block(";;", ";;&", "esac")))
            self._skip(";;", ";;&", "\n", "(")
        self._expect("esac", opening)
        return case


def parse(text: str, line: int = 1) -> ShellBlock:
    return _Parser(tokenise(text, line)).block()
