"""Reduces Python source to its logic: the syntax tree without comments, docstrings or messages.

A message is recognized by where it stands, never by how it reads, so no query or pattern is mistaken for one:

- any argument of a call in OUTPUT_CALLS;
- a string argument of a raised call, of an exception, or of a call in MESSAGE_CALLS;
- a string that is assigned to a name that matches MESSAGE_NAME, or passed under such a keyword;
- a string that a function that matches MESSAGE_FUNCTION_NAME returns or yields.

A message anywhere else is hashed like logic, which costs a needless rerun and never a stale result.
"""

import ast
import re

OUTPUT_CALLS = {"print", "print_lines", "log.info", "log.warning"}
MESSAGE_CALLS = {"Rejected", "define_column", "track_progress"}
CARD_TEXT_CALL = "MethodCard"
MESSAGE_NAME = re.compile(r"(?i)(.*_)?(message|detail|description|remedy)s?")
MESSAGE_FUNCTION_NAME = re.compile(r"_?(explain(_.*)?|.*_messages?)")


def dump_logic(source: bytes, include_card_text: bool = False) -> str:
    """Return a text that is equal for two versions of `source` that differ only in wording and formatting."""
    return ast.dump(_MessageRemover(include_card_text).visit(ast.parse(source)))


class _MessageRemover(ast.NodeTransformer):
    def __init__(self, include_card_text: bool) -> None:
        self._include_card_text = include_card_text
        self._is_in_message_function = False

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if _is_string(node.value) else self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.msg = None
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call):
            node.exc.args = list(map(_remove_text, node.exc.args))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _get_dotted_name(node.func)
        if name in OUTPUT_CALLS or (name == CARD_TEXT_CALL and not self._include_card_text):
            return ast.Call(node.func, [], [])
        if name in MESSAGE_CALLS or name.endswith("Error"):
            node.args = list(map(_remove_text, node.args))
        return self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if MESSAGE_NAME.fullmatch(node.arg or ""):
            node.value = _remove_text(node.value)
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return self._visit_assignment(node, node.targets[0])

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        return self._visit_assignment(node, node.target)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        was_in_message_function = self._is_in_message_function
        self._is_in_message_function = bool(MESSAGE_FUNCTION_NAME.fullmatch(node.name))
        self.generic_visit(node)
        self._is_in_message_function = was_in_message_function
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return self._visit_result(node)

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        return self._visit_result(node)

    def _visit_assignment(self, node: ast.Assign | ast.AugAssign, target: ast.expr) -> ast.AST:
        if isinstance(target, ast.Name) and MESSAGE_NAME.fullmatch(target.id):
            node.value = _remove_text(node.value)
        return self.generic_visit(node)

    def _visit_result(self, node: ast.Return | ast.Yield) -> ast.AST:
        if self._is_in_message_function and node.value:
            node.value = _remove_text(node.value)
        return self.generic_visit(node)


def _remove_text(node: ast.expr) -> ast.expr:
    """Replace the string expressions at the top of `node` by an empty string. Conditions and keys stay."""
    match node:
        case ast.IfExp():
            return ast.IfExp(node.test, _remove_text(node.body), _remove_text(node.orelse))
        case ast.BinOp():
            return ast.BinOp(_remove_text(node.left), node.op, _remove_text(node.right))
        case ast.BoolOp():
            return ast.BoolOp(node.op, list(map(_remove_text, node.values)))
        case ast.List() | ast.Tuple():
            return ast.Tuple(list(map(_remove_text, node.elts)))
        case ast.Call(func=ast.Attribute(value=ast.Constant(), attr="join"), args=[items]):
            return _remove_text(items)
        case ast.GeneratorExp() | ast.ListComp():
            return ast.GeneratorExp(_remove_text(node.elt), node.generators)
        case ast.Dict():
            return ast.Dict(node.keys, list(map(_remove_text, node.values)))
    return ast.Constant("") if _is_string(node) else node


def _is_string(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _get_dotted_name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_get_dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
