"""Inserts and removes entries in the text of a YAML file, and leaves the rest, such as comments, unchanged."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, YAMLError

from ..datasets.file_io import write_bytes
from ..datasets.tables.formats import decode_text
from ..schemas.config import format_yaml, read_yaml
from ..schemas.errors import AgelineError

KeyPath = tuple[str | int, ...]


class YamlEditor:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.document: Any = read_yaml(path, YAML(typ="safe")) if path.is_file() else None
        text = decode_text(path.read_bytes(), path.name) if path.is_file() else ""
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._text = text.replace("\r\n", "\n")
        self._is_modified = False

    def append(self, key_path: KeyPath, entry: dict[str, Any] | list[Any], block_text: str | None = None) -> None:
        """Append the one item of `entry` to the collection at `key_path`. `block_text` may spell it with comments."""
        self._apply_edit(
            lambda: _insert_text(self._text, key_path, json.dumps(entry), block_text or format_yaml(entry)),
            _append_value(self.document, key_path, entry),
            f"add {json.dumps(entry)} under {format_key_path(key_path) or 'the top level'}",
        )

    def remove(self, key_path: KeyPath) -> None:
        """Remove the entry at `key_path`, with the comments on its own lines."""
        expected = _remove_value(self.document, key_path)
        self._apply_edit(lambda: _remove_text(self._text, key_path), expected, f"remove {format_key_path(key_path)}")

    def get_value(self, key_path: KeyPath) -> Any:
        """Return the value under the mapping keys `key_path`, or None if there is none."""
        value = self.document
        for key in key_path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def save(self) -> None:
        if self._is_modified:
            write_bytes(self._path, self._text.replace("\n", self._newline).encode())

    def _apply_edit(self, edit_text: Callable[[], str], expected: Any, description: str) -> None:
        try:
            text = edit_text()
            is_valid = YAML(typ="safe").load(text) == expected
        except YAMLError, LookupError:
            text = ""
            is_valid = False
        if not is_valid:
            raise AgelineError(
                f"Cannot {description} in {self._path}, perhaps because of a YAML alias. Edit it by hand. "
                "No file is changed."
            )
        self.document = expected
        self._text = text
        self._is_modified = True


def format_key_path(key_path: KeyPath) -> str:
    return ".".join(key for key in key_path if isinstance(key, str))


def _append_value(document: Any, key_path: KeyPath, entry: Any) -> Any:
    """Return a copy of `document` with `entry` appended at `key_path`."""
    if not key_path:
        return {**(document or {}), **entry} if isinstance(entry, dict) else [*(document or ()), *entry]
    copy = document.copy()
    copy[key_path[0]] = _append_value(document[key_path[0]], key_path[1:], entry)
    return copy


def _remove_value(document: Any, key_path: KeyPath) -> Any:
    copy = document.copy()
    key, *inner_keys = key_path
    if inner_keys:
        copy[key] = _remove_value(document[key], tuple(inner_keys))
    else:
        del copy[key]
    return copy


def _find_node(node: Any, key_path: KeyPath) -> tuple[Any, Any, bool]:
    """Return the last mapping key's node on `key_path`, the node at its end, and whether its parent has flow style."""
    key_node: Any = None
    is_inside_flow = False
    for key in key_path:
        is_inside_flow = bool(node.flow_style)
        if isinstance(node, MappingNode):
            key_node, node = {pair[0].value: pair for pair in node.value}[key]
        else:
            node = node.value[key]
    return key_node, node, is_inside_flow


def _remove_text(text: str, key_path: KeyPath) -> str:
    text = text if text.endswith("\n") else f"{text}\n"
    root = YAML(typ="safe", pure=True).compose(text)
    parent_key_node, parent, _ = _find_node(root, key_path[:-1])
    key_node, node, is_inside_flow = _find_node(root, key_path)
    start = (key_node if isinstance(parent, MappingNode) else node).start_mark.index
    end = _get_end_index(node)
    if is_inside_flow:
        following_comma = re.match(r"\s*,\s*", text[end:])
        if following_comma:
            return text[:start] + text[end + following_comma.end() :]
        return text[:start].rstrip().removesuffix(",") + text[end:]
    head = text[: text.rfind("\n", 0, start) + 1]
    tail = text[text.index("\n", len(text[:end].rstrip())) + 1 :]
    if head.endswith("\n\n") and tail[:1] in ("", "\n"):  # Keep one of the blank lines around the entry.
        head = head[:-1]
    if len(parent.value) == 1 and parent_key_node:
        index = head.index(":", parent_key_node.end_mark.index) + 1
        head = f"{head[:index]} {'{}' if isinstance(parent, MappingNode) else '[]'}{head[index:]}"
    return head + tail


def _insert_text(text: str, key_path: KeyPath, flow_text: str, block_text: str) -> str:
    text = text if text.endswith("\n") or not text else f"{text}\n"
    node: Any = YAML(typ="safe", pure=True).compose(text)
    if node is None:
        return text + block_text.lstrip("\n")
    key_node, node, is_inside_flow = _find_node(node, key_path)
    if isinstance(node, ScalarNode) or not node.value:  # Null, or an empty flow collection.
        start, end = node.start_mark.index, node.end_mark.index
        if is_inside_flow or key_node is None:
            return f"{text[:start]} {flow_text}{text[end:]}"
        text = text[:start].rstrip(" ") + text[end:]
        return _insert_block(text, key_node.end_mark.index, key_node.start_mark.column + 2, block_text.lstrip("\n"))
    if node.flow_style:
        end = max(map(_get_end_index, _iter_children(node)))
        return f"{text[:end]}, {flow_text[1:-1]}{text[end:]}"
    first_line = text.split("\n")[next(_iter_children(node)).start_mark.line]
    indent = node.value[0][0].start_mark.column if isinstance(node, MappingNode) else first_line.index("-")
    return _insert_block(text, len(text[: _get_end_index(node)].rstrip()), indent, block_text)


def _insert_block(text: str, index: int, indent: int, block_text: str) -> str:
    """Insert `block_text` below the line that contains `index`."""
    line_end = text.index("\n", index) + 1
    return text[:line_end] + textwrap.indent(block_text, " " * indent) + text[line_end:]


def _iter_children(node: Any) -> Iterator[Node]:
    for child in node.value:
        yield from child if isinstance(node, MappingNode) else [child]


def _get_end_index(node: Any) -> int:
    """Return where a node's content ends. A block collection's own end mark lies after the comments that follow it."""
    if isinstance(node, ScalarNode) or node.flow_style:
        return node.end_mark.index
    return max(map(_get_end_index, _iter_children(node)))
