"""A node is a text, or a list of a tag, its attributes and its children."""

from __future__ import annotations

from typing import Any

Node = str | list[Any]


def element(tag: str, *children: Node, **attributes: str) -> list[Any]:
    return [tag, attributes, *children]


def span(kind: str, text: str) -> Node:
    return ["span", {"class": kind}, text]
