"""From a record to its tokens, and which of them are trained on."""

import bisect
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lax_linear.cli import corpus
from lax_linear.cli.records import Record

_STAND_IN = "\U0010fffd"  # a private character, for a reply


class Document(NamedTuple):
    place: str
    text: str
    replies: list[tuple[int, int]] | None = None  # Of a conversation: the spans of `text` that are trained on.


class Encoder:
    """Turns records into documents, and those into tokens.

    Args:
        tokenizer: one of transformers', or None for bytes.
        stop_tokens: those that end a text or a turn.
    """

    def __init__(self, text_field: str, tokenizer: Any = None, stop_tokens: Sequence[int] = ()) -> None:
        self.text_field, self.tokenizer = text_field, tokenizer
        if tokenizer is not None:
            own = tokenizer.eos_token_id
            self._end_of_text = list(stop_tokens[:1]) if own is None else [own]
            ends = filter(None, tokenizer.convert_ids_to_tokens(list(stop_tokens)))
            self._end_of_turn = re.compile(rf"(\s*({'|'.join(map(re.escape, ends))}))?")

    def document(self, record: Record) -> Document:
        """Whatever is wrong with a record is found here, so that tokenizing can wait until it is due."""
        fields, place = record.fields(), record.place
        if fields.get("messages") is not None:
            document = self._conversation(place, _checked_messages(fields["messages"], place), fields.get("tools"))
        elif self.text_field not in fields:
            found = ", ".join(map(repr, fields)) or "no fields"
            advice = "name the text's field with --text-field"
            raise ValueError(f"{place} has neither {self.text_field!r} nor 'messages', but {found:.200}; {advice}")
        elif not isinstance(text := fields[self.text_field], str):
            raise ValueError(f"{place}: {self.text_field!r} must be a string, got {text!r:.80}")
        else:
            document = Document(place, text)
        try:
            document.text.encode()
        except UnicodeEncodeError as error:
            near = document.text[max(error.start - 20, 0) : error.end]
            raise ValueError(f"{place} is not valid UTF-8 at {near!a:.80}; save the file as UTF-8") from None
        return document

    def tokens(self, document: Document) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each whether it is to be predicted."""
        if self.tokenizer is None:
            ids = np.concatenate([corpus.encode(document.text), [corpus.BOUNDARY]])
        elif document.replies is None:
            ids = self.tokenizer.encode(document.text)
            ids = np.array(ids if ids[-1:] == self._end_of_text else ids + self._end_of_text)
        else:
            encoded = self.tokenizer(document.text, add_special_tokens=False, return_offsets_mapping=True)
            if "offset_mapping" not in encoded:
                raise ValueError(f"{document.place}: finding the replies among the tokens needs a tokenizer.json")
            own, spans = np.reshape(encoded["offset_mapping"], (-1, 1, 2)), np.reshape(document.replies, (-1, 2))
            return np.array(encoded["input_ids"]), ((own[..., 1] > spans[:, 0]) & (own[..., 0] < spans[:, 1])).any(1)
        return ids, np.ones(len(ids), bool)

    def _conversation(self, place: str, messages: list[dict[str, Any]], tools: Any) -> Document:
        """A reply is whatever changes when a stand-in takes its place, and the token that ends its turn.

        Rendering only the turns before it would not do: templates drop the reasoning from all but the last reply.
        """
        if self.tokenizer is None or not self.tokenizer.chat_template:
            raise ValueError(f"{place} holds messages, which need a --tokenizer or --init with a chat template")

        def rendered(messages: list[dict[str, Any]]) -> str:
            try:
                return self.tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False)
            except Exception as error:  # A template may raise anything.
                raise ValueError(f"{place}: the chat template failed: {error!s:.300}") from error

        text, replies = rendered(messages), []
        for n in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
            others = [*messages[:n], {"role": "assistant", "content": _STAND_IN}, *messages[n + 1 :]]
            before, shown, after = rendered(others).partition(_STAND_IN)
            if shown:
                turn: Any = self._end_of_turn.match(text, len(text) - _shared(after[::-1], text[::-1]))
                replies.append((_shared(before, text), turn.end()))
        if not replies:
            raise ValueError(f"{place} has no message with the role 'assistant', and so nothing to train on")
        return Document(place, text, replies)


def _shared(a: str, b: str) -> int:
    """How many characters they start with alike."""
    return bisect.bisect(range(1, len(a) + 1), False, key=lambda n: not b.startswith(a[:n]))


def _checked_messages(messages: Any, place: str) -> list[dict[str, Any]]:
    if not messages or not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise ValueError(f"{place}: 'messages' must be a list of objects, got {messages!r:.80}")
    # Parquet gives every message the fields of all, as nulls, which templates would take for present.
    messages = [{name: value for name, value in one.items() if value is not None} for one in messages]
    for number, one in enumerate(messages, 1):
        if "tool_calls" in one:
            one.setdefault("content", "")
        if not (isinstance(one.get("role"), str) and isinstance(one.get("content"), str)):
            raise ValueError(f"{place}: message {number} needs the strings 'role' and 'content', got {one!r:.80}")
    return messages
