"""Splits a user's WGSL into tokens and module-scope declarations. wgpu judges its validity."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<skip>[\s\u200e\u200f]+|//[^\n\v\f\r\x85\u2028\u2029]*)
      | 0[xX][0-9a-fA-F.]+(?:[pP][+-]?\d+)?\w*
      | (?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\w*
      | (?:\w|[^\x00-\x7f\s\u200e\u200f])+
      | /\* | && | \|\| | [=!]= | -> | .""",
    re.VERBOSE,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
MAX_NESTING, MAX_CHAIN = 128, 1024
_CLOSERS = {"(": ")", "{": "}"}
_NAMED = ("alias", "const", "fn", "override", "struct", "var")
_VAR_TAIL = ["<", "function", ">"]


def split(source: str) -> Iterator[re.Match[str]]:
    """The tokens. `<` and `>` always stand alone, since `>>` may close two template lists."""
    position = 0
    while match := _TOKEN.match(source, position):
        position = match.end()
        if match[0] == "/*":
            depth = 1
            while depth and (mark := _COMMENT_MARK.search(source, position)):
                depth, position = depth + (1 if mark[0] == "/*" else -1), mark.end()
        elif not match["skip"]:
            yield match


def first_too_deep(source: str) -> int | None:
    """The line where it first nests or chains so much that wgpu's compiler may run out of stack."""
    # For each open bracket: the depth of the tree being read, and of the deepest one so far.
    levels, before = [[0, 0]], ""
    for match in split(source):
        token, level = match[0], levels[-1]
        if token in (",", ";") or (before == "}" and token != "else"):
            level[:] = 0, max(level)
        before = token
        if token in "([{":
            levels.append([0, 0])
        elif token in ")]}" and len(levels) > 1:
            inner = max(levels.pop())
            levels[-1][0] = max(levels[-1][0], inner) + (token != "}")
        elif token == "else" or token[0] in "+-*/%&|^~!=<.":
            level[0] += 1
        if len(levels) > MAX_NESTING or levels[-1][0] > MAX_CHAIN:
            return source.count("\n", 0, match.start()) + 1
    return None


class Attribute(NamedTuple):
    """Positions count tokens: from the `@` to just past the attribute."""

    start: int
    end: int

    @property
    def argument(self) -> int:
        return self.start + 3


class Declaration(NamedTuple):
    keyword: str
    name: str
    attributes: dict[str, Attribute]
    #: The positions of its keyword, of its name, and just past its end.
    start: int
    at: int
    end: int


class Module:
    """Malformed source raises ValueError or IndexError."""

    def __init__(self, source: str) -> None:
        self.source = source
        matches = list(split(source))
        self.tokens = [match[0] for match in matches]
        self.offsets = [match.start() for match in matches]
        self.declarations = {found.name: found for found in self._declared()}

    def _declared(self) -> Iterator[Declaration]:
        tokens, position = self.tokens, 0
        while position < len(tokens):
            attributes, start = self.attributes_at(position)
            keyword, at = tokens[start], start + 1
            if keyword in ("fn", "struct"):
                position = self.past(tokens.index("{", start))
            else:
                position = tokens.index(";", start) + 1
            if keyword == "var" and tokens[at] == "<":
                at = tokens.index(">", at) + 1
            if keyword in _NAMED:
                yield Declaration(keyword, tokens[at], attributes, start, at, position)

    def past(self, position: int) -> int:
        """The position after the bracket that closes the one at `position`."""
        opener, depth = self.tokens[position], 1
        while depth:
            position += 1
            token = self.tokens[position]
            depth += (token == opener) - (token == _CLOSERS[opener])
        return position + 1

    def attributes_at(self, position: int) -> tuple[dict[str, Attribute], int]:
        """The attributes that start here, by name, and the position after them."""
        found = {}
        while self.tokens[position] == "@":
            end = self.past(position + 2) if self.tokens[position + 2] == "(" else position + 2
            found[self.tokens[position + 1]] = Attribute(position, end)
            position = end
        return found, position

    def qualifiers(self, variable: Declaration) -> list[str]:
        """A variable's address space and access mode, as far as it states them."""
        return self.tokens[variable.start + 2 : variable.at - 1 : 2]

    def line_of(self, position: int) -> int:
        return self.source.count("\n", 0, self.offsets[position]) + 1

    def references(self, declaration: Declaration) -> Iterator[int]:
        """Where it names other declarations. Locals and members may go by the same names."""
        tokens = self.tokens
        scopes: list[set[str]] = [set()]
        #: The depths of the scopes that `for` opens, which end with its body.
        headers: list[int] = []
        declared = ""
        first = min((a.start for a in declaration.attributes.values()), default=declaration.at)
        for position in range(first, declaration.end):
            token, before = tokens[position], tokens[position - 1]
            if token in ("{", "for"):
                scopes.append(set())
                headers += [len(scopes)] * (token == "for")
            elif token == "}":
                scopes.pop()
                if headers and headers[-1] == len(scopes):
                    del headers[-1], scopes[-1]
            elif token == ";":
                # A local comes into scope only after its own initialiser.
                scopes[-1].add(declared)
                declared = ""
            elif token not in self.declarations or position == declaration.at:
                continue
            elif before in ("let", "var", "const") or tokens[position - 3 : position] == _VAR_TAIL:
                declared = token
            elif tokens[position + 1] == ":" and declaration.keyword == "struct":
                continue
            elif tokens[position + 1] == ":" and len(scopes) == 1:
                scopes[0].add(token)
            elif before not in (".", "@") and not any(token in scope for scope in scopes):
                yield position

    def reachable_from(self, root: Declaration) -> list[Declaration]:
        """It and all that it uses, in the order of the source."""
        found, waiting = {root.name}, [root]
        while waiting:
            names = {self.tokens[at] for at in self.references(waiting.pop())} - found
            found |= names
            waiting += [self.declarations[name] for name in names]
        return [declaration for name, declaration in self.declarations.items() if name in found]
