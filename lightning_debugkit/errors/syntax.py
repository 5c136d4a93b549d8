"""The user's source as syntax, so that a value can be named and a fix given as the line to write."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

from executing import Source

from lightning_debugkit.findings import Location

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)


@dataclass(frozen=True)
class Expression:
    """An expression or a statement in the source of a function."""

    code: CodeType
    node: ast.expr | ast.stmt

    def __str__(self) -> str:
        return ast.unparse(self.node)

    @property
    def location(self) -> Location:
        return Location(self.code.co_filename, self.node.lineno, self.code.co_name)

    @property
    def parent(self) -> ast.AST | None:
        return next(around(self.node), None)

    def covers(self, place: Location | None) -> bool:
        """Whether its statement has this line."""
        node = self.statement().node
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        return place is not None and place.file == self.code.co_filename and place.line in lines

    def part(self, node: ast.expr) -> Expression:
        return Expression(self.code, node)

    def statement(self) -> Expression:
        """The statement that it is a part of."""
        nodes = (self.node, *around(self.node))
        return Expression(self.code, next(node for node in nodes if isinstance(node, ast.stmt)))

    def stores(self, name: str) -> list[ast.Name]:
        """Where its function assigns to a variable, from top to bottom."""
        scope = next(node for node in around(self.node) if isinstance(node, _SCOPES))
        names = (node for node in _within(scope) if isinstance(node, ast.Name) and node.id == name)
        return sorted((node for node in names if isinstance(node.ctx, ast.Store)), key=lambda node: node.lineno)

    def followed_by(self, suffix: str) -> str:
        """Its text with ``.copy()``, ``[0]`` or the like after it."""
        if isinstance(self.node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            return f"{self}{suffix}"
        return f"({self}){suffix}"


def changed(parts: Sequence[Expression], text: str) -> str:
    """The words that tell the user to write ``text`` in the place of these expressions."""
    first = parts[0]
    if any(part.node.end_lineno != first.node.lineno for part in parts):
        return f"replace `{first}` with `{text}`"
    line = linecache.getline(first.code.co_filename, first.node.lineno).encode()  # columns count bytes
    for node in sorted((part.node for part in parts), key=lambda node: -node.col_offset):
        line = line[: node.col_offset] + text.encode() + line[node.end_col_offset :]
    return f"change the line to `{line.decode().strip()}`"


def around(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that hold this one, innermost first."""
    while parent := getattr(node, "parent", None):
        yield parent
        node = parent


def _within(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes in a function or a block, without those of the functions and classes that it defines."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _within(node)


def last_assigned(variable: Expression) -> Expression | None:
    """What a variable was set to, or unpacked from, where no branch or loop can have set it to something else."""
    stores = variable.stores(str(variable))
    earlier = [node for node in stores if node.lineno < variable.statement().node.lineno]
    if not earlier or not isinstance(statement := variable.part(earlier[-1]).statement().node, ast.Assign):
        return None
    blocks = (part for _, part in ast.iter_fields(next(around(statement))) if isinstance(part, list))
    block = next(part for part in blocks if statement in part)
    is_only = len(stores) == 1 and str(variable) not in inspect.getargs(variable.code).args
    if not is_only and not any(node in block for node in around(variable.node)):
        return None
    return variable.part(statement.value)


def from_earlier_pass(inside: Expression) -> list[ast.Name]:
    """The variables that the loop around an expression reads before it assigns to them."""
    loop = next((node for node in around(inside.node) if isinstance(node, ast.For | ast.While)), None)
    if loop is None:
        return []

    def is_write(name: ast.Name) -> bool:
        return isinstance(name.ctx, ast.Store) and not isinstance(next(around(name)), ast.AugAssign)

    def order(name: ast.Name) -> tuple[int, int, bool]:
        statement = inside.part(name).statement().node
        return statement.lineno, statement.col_offset, is_write(name)

    names = [node for node in _within(loop) if isinstance(node, ast.Name)]
    first_uses: dict[str, ast.Name] = {}
    for name in sorted(names, key=order):
        first_uses.setdefault(name.id, name)
    return [name for name in first_uses.values() if not is_write(name)]


def definition(code: CodeType) -> ast.FunctionDef | None:
    tree = Source.for_filename(code.co_filename).tree
    for node in (item for item in ast.walk(tree) if isinstance(item, ast.FunctionDef)) if tree else ():
        if min([node.lineno, *(item.lineno for item in node.decorator_list)]) == code.co_firstlineno:
            return node
    return None


def start_of(code: CodeType) -> Location:
    return Location(code.co_filename, code.co_firstlineno, code.co_name)


def returned(code: CodeType) -> Expression | None:
    """What a function returns or yields, if it does so in one place."""
    function = definition(code)
    values = [node.value for node in _within(function) if isinstance(node, ast.Return | ast.Yield)] if function else []
    return Expression(code, values[0]) if len(values) == 1 and values[0] else None


def end_of(code: CodeType) -> Location:
    """The line of a function's one ``return``, or else its first line."""
    value = returned(code)
    return value.location if value else start_of(code)
