"""Put the values of `-p NAME VALUE` into a notebook.

papermill assigns them in a new cell, after the tagged one has worked with its defaults. Here each is assigned on the
line after its default, so whatever the cell computes from it follows.
"""

import ast
import builtins
import difflib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode

from course.errors import CourseError
from course.runner import conversion
from course.runner.inside import MODULE
from course.runner.notebooks import tags

MARK = "  # given with -p"

_INJECTED = "injected-parameters"  # the tag of papermill's cell, which a notebook that was run before may have
_PLAIN = ("str", "bool", "int", "float", "list", "tuple", "set", "dict")
_WRAPPERS = ("Optional", "Union", "Final", "Annotated")


@dataclass(frozen=True)
class Default:
    kind: type | None  # None if only the kernel can tell
    annotation: str = ""  # a type that only the kernel knows, such as Path
    optional: bool = False


@dataclass
class Applied:
    names: list[str] = field(default_factory=list)  # given now, or in the run that made this notebook
    cells: list[NotebookNode] = field(default_factory=list)
    values: dict[str, object] = field(default_factory=dict)  # those that are known before the kernel starts
    deferred: dict[str, str] = field(default_factory=dict)  # by name, the code with which the kernel converts a value

    def record_deferred(self, cell: NotebookNode, code: Mapping[str, str]) -> None:
        """Write down what the kernel made of the deferred values, so that the saved notebook runs anywhere."""
        for name in self.deferred.keys() & code.keys():
            cell.source = cell.source.replace(self.deferred[name], code[name])


def defaults(notebook: NotebookNode) -> dict[str, Default]:
    """The names that the cells tagged `parameters` assign."""
    if not (cells := _tagged(notebook, "parameters")):
        raise CourseError(
            "The notebook has no cell tagged `parameters`, so its own values would replace yours, with no warning. "
            "In JupyterLab, add that tag to the cell with the defaults (the gear icon in the right sidebar)."
        )
    found: dict[str, Default] = {}
    for statement in (statement for cell in cells for statement in _parse(cell)[1]):
        for name, value in _assignments(statement):
            annotation = statement.annotation if isinstance(statement, ast.AnnAssign) else None
            found.setdefault(name, _default(value, annotation))
    return found


def check(notebook: NotebookNode, given: Mapping[str, str]) -> dict[str, str | None]:
    """Python code for each value, or None where the default is computed and only the kernel knows its type."""
    known = defaults(notebook) if given else {}
    code: dict[str, str | None] = {}
    for name, text in given.items():
        if name not in known:
            message = f"The notebook has no parameter {name!r}."
            if close := difflib.get_close_matches(name.lower(), known, n=1):
                message += f" Did you mean {close[0]!r}?"
            raise CourseError(f"{message} Its parameters are: {', '.join(known) or 'none'}.")
        kind = known[name].kind
        try:
            code[name] = conversion.code_for(name, text, kind, optional=known[name].optional) if kind else None
        except ValueError as error:
            raise CourseError(str(error)) from None
    return code


def apply(notebook: NotebookNode, given: Mapping[str, str]) -> Applied:
    """Change the notebook's tagged cells."""
    applied, code = Applied(), _injected(notebook)
    for name, known in check(notebook, given).items():
        if known is None:
            default = defaults(notebook)[name]
            kind = default.annotation or f"type({name})"
            arguments = f"{name!r}, {given[name]!r}, {kind}, {kind!r}, {default.optional}"
            known = applied.deferred[name] = f"eval({MODULE}.given({arguments}))"
        code[name] = known
    earlier = notebook.metadata.get("papermill", {}).get("parameters", {})
    applied.names = list({**earlier, **code})
    for name, text in code.items():
        with suppress(ValueError, SyntaxError):
            applied.values[name] = ast.literal_eval(text)
    applied.cells = _tagged(notebook, "parameters", _INJECTED) if applied.names else []
    for cell in applied.cells if code else ():
        _assign(cell, code)
    return applied


def _tagged(notebook: NotebookNode, *wanted: str) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and set(wanted) & set(tags(cell))]


def _parse(cell: NotebookNode) -> tuple[str, list[ast.stmt]]:
    """The cell as plain Python, and its statements."""
    with suppress(SyntaxError):
        return cell.source, ast.parse(cell.source).body
    try:
        return (source := TransformerManager().transform_cell(cell.source)), ast.parse(source).body
    except SyntaxError as error:
        raise CourseError(f"The `parameters` cell has a syntax error on line {error.lineno}: {error.msg}.") from None


def _injected(notebook: NotebookNode) -> dict[str, str]:
    code = {}
    for statement in (statement for cell in _tagged(notebook, _INJECTED) for statement in _parse(cell)[1]):
        for name, value in _assignments(statement):
            with suppress(ValueError, TypeError):
                code[name] = repr(ast.literal_eval(value or ast.Pass()))
    return code


def _assignments(statement: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Each variable that a statement sets, with its value if that stands in the text."""
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _pairs(target, statement.value)
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        yield from _pairs(statement.target, statement.value)
    elif isinstance(statement, ast.AugAssign):
        yield from _pairs(statement.target, None)
    elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for inner in ast.iter_child_nodes(statement):  # of an `if` or a `try`
            yield from ((name, None) for name, _ in _assignments(inner))


def _pairs(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple | ast.List):
        parts = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        for at, part in enumerate(target.elts):
            yield from _pairs(part, parts[at] if len(parts) == len(target.elts) else None)


def _default(value: ast.expr | None, annotation: ast.expr | None) -> Default:
    kind: type | None = None
    with suppress(ValueError, TypeError):
        kind = type(ast.literal_eval(value or ast.Pass()))
    if (
        isinstance(value, ast.Call)
        and len(value.args) == 1
        and ast.unparse(value.func).endswith(("environ.get", "getenv"))
    ):
        kind = str  # though it is None while the variable is not set
    named = list(_types(annotation)) if annotation else []
    optional = kind is type(None) or "None" in named
    if len(named := [name for name in named if name != "None"]) != 1:
        return Default(kind, optional=optional)
    if (plain := named[0].rpartition(".")[2].lower()) in _PLAIN:
        return Default(getattr(builtins, plain), optional=optional)
    if kind is type(None) and plain not in ("any", "object", "literal", "sequence", "mapping", "iterable"):
        return Default(None, named[0], optional)
    return Default(kind, optional=optional)


def _types(annotation: ast.expr) -> Iterator[str]:
    """`list[int] | None` gives list and None."""
    if isinstance(annotation, ast.BinOp):
        yield from (*_types(annotation.left), *_types(annotation.right))
    elif isinstance(annotation, ast.Tuple):
        yield from (name for part in annotation.elts for name in _types(part))
    elif isinstance(annotation, ast.Subscript):
        outer = ast.unparse(annotation.value)
        yield from _types(annotation.slice) if outer.endswith(_WRAPPERS) else [outer]
        yield from ["None"] if outer.endswith("Optional") else []
    elif isinstance(annotation, ast.Name | ast.Attribute) or ast.unparse(annotation) == "None":
        yield ast.unparse(annotation)


def _assign(cell: NotebookNode, code: Mapping[str, str]) -> None:
    """Add an assignment after each statement that sets one of these names."""
    again = tuple(f"{name} = " for name in code)
    cell.source = "\n".join(
        line for line in cell.source.split("\n") if not (line.startswith(again) and line.endswith(MARK))
    )
    source, statements = _parse(cell)
    lines = [line.encode(errors="surrogatepass") for line in source.split("\n")]  # ast counts columns in bytes
    following: ast.stmt | None = None
    for statement in reversed(statements):
        assert statement.end_lineno
        at = statement.end_lineno - 1
        for name in dict.fromkeys(name for name, _ in _assignments(statement) if name in code):
            assignment = f"{name} = {code[name]}".encode()
            if following and following.lineno == statement.end_lineno:
                lines[at] = lines[at][: following.col_offset] + assignment + b"; " + lines[at][following.col_offset :]
            else:
                lines[at] += b"\n" + assignment + MARK.encode()
        following = statement
    cell.source = b"\n".join(lines).decode(errors="surrogatepass")
