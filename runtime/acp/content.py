"""Turns an editor's content blocks into the text and images of a prompt."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from urllib.parse import unquote

from acp import schema

from callboard.messages.errors import invalid_argument

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def prompt_of(blocks: Sequence[Block]) -> tuple[str, list[bytes]]:
    """A resource is named where the user mentioned it, and its text follows the user's own."""
    words, attached, images = "", [], []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words = _joined(words, block.text)
            case schema.ImageContentBlock():
                images.append(_decoded(block.data))
            case schema.ResourceContentBlock():
                words = _joined(words, _place(block.uri))
            case schema.EmbeddedResourceContentBlock(resource=resource):
                words = _joined(words, place := _place(resource.uri))
                if isinstance(resource, schema.TextResourceContents):
                    source = json.dumps(place, ensure_ascii=False)
                    attached.append(f"<resource from={source}>\n{resource.text}\n</resource>")
                elif (resource.mime_type or "").startswith("image/"):
                    images.append(_decoded(resource.blob))
                else:
                    raise invalid_argument(f"{place[:200]} is neither text nor an image.")
            case _:
                raise invalid_argument("A prompt cannot hold audio.")
    if images and not words.strip():
        words = "[image]"  # a prompt must have text
    return "\n\n".join([words, *attached]), images


def _joined(before: str, after: str) -> str:
    touching = before[-1:].strip() and after[:1].strip()
    return f"{before} {after}" if touching else before + after


def _place(uri: str) -> str:
    """The file tools take paths."""
    return unquote(uri.removeprefix("file://")) if uri.startswith("file:///") else uri


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise invalid_argument("An image's data is not base64.") from None
