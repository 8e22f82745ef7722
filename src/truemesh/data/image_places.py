"""Where a conversation's images stand in its messages, spelt so that the chat template writes a token for each."""

from truemesh.data.images import ImageFormat
from truemesh.data.messages import Message
from truemesh.data.shapes import FileRow
from truemesh.data.template import ChatTemplate, Refusal

# How many data sets mark an image's place in a message.
_PLACEHOLDER = "<image>"


def with_images(row: FileRow, template: ChatTemplate, form: ImageFormat) -> list[Message]:
    """Images that the messages give no place go in front of the first of the user's."""
    messages = [{**message, "content": _as_parts(message["content"])} for message in row.messages]
    token = template.tokenizer.convert_ids_to_tokens(form.token)
    parts = [part for message in messages for part in message["content"]]
    if not any(part["type"] == "image" or token in part["text"] for part in parts):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = [{"type": "image"}] * len(row.images) + first["content"]

    opening, closing = template.tokenizer.convert_ids_to_tokens(list(form.brackets))
    spelled = [
        {**message, "content": "".join(part.get("text", f"{opening}{token}{closing}") for part in message["content"])}
        for message in messages
    ]
    listed = [
        message if {"type": "image"} in message["content"] else plain
        for message, plain in zip(messages, spelled, strict=True)
    ]
    try:
        knows_images = template.render(listed, row.tools).count(token) == len(row.images)
    except Refusal:  # it joins the content to a string
        knows_images = False
    return listed if knows_images else spelled


def _as_parts(content: str | list[Message]) -> list[Message]:
    if isinstance(content, list):
        return content
    first, *others = content.split(_PLACEHOLDER)
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]
