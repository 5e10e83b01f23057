"""Documents as one stream of bytes, cut into packed rows."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

VOCAB_SIZE = 256
# Stands before each document and so ends the one before. UTF-8 never uses this byte.
BOUNDARY = 0xFF

_LEAST_BYTES, _MOST_HELD_OUT = 40, 2**16


class Batch(NamedTuple):
    """[B,T] each. `targets` are the tokens after `inputs`; `segment_ids` tell the documents in a row apart."""

    inputs: np.ndarray
    targets: np.ndarray
    segment_ids: np.ndarray
    counted: np.ndarray  # which targets are in the loss
    valid: np.ndarray | None = None  # which inputs are not padding


class Corpus(NamedTuple):
    training: np.ndarray
    held_out: np.ndarray

    def batch(self, seed: int, step: int, rows: int, length: int) -> Batch:
        """Random windows of the training text. A function of the step alone, so a run can start at any."""
        starts = np.random.default_rng([seed, step]).integers(len(self.training), size=rows)
        return _windows(self.training, starts, length)

    def held_out_batches(self, rows: int, length: int) -> Iterator[Batch]:
        """Batches of one shape, which count every held-out byte after the first once."""
        count = len(self.held_out) - 1
        for first in range(0, count, rows * length):
            index = first + np.arange(rows * length).reshape(rows, length)
            yield _windows(self.held_out, index[:, 0], length)._replace(counted=index < count)

    def digest(self) -> str:
        return hashlib.sha256(self.training.data).hexdigest()[:12]

    def bigram_bits_per_byte(self) -> float:
        """The held-out loss of predicting each byte from the one before, with 0.01 added to every count."""
        pairs = self.training[:-1].astype(np.uint16) * VOCAB_SIZE + self.training[1:]
        counts = np.bincount(pairs, minlength=VOCAB_SIZE**2).reshape(VOCAB_SIZE, VOCAB_SIZE) + 0.01
        probabilities = counts / counts.sum(1, keepdims=True)
        return float(-np.log2(probabilities[self.held_out[:-1], self.held_out[1:]]).mean())


def split_corpus(documents: Sequence[str], source: object) -> Corpus:
    """Shuffle the documents, the same way in every run, and hold out the last 5% of their bytes, or 64 KiB."""
    order = np.random.default_rng(0).permutation(len(documents))
    stream = np.concatenate([encode(documents[index]) for index in order.tolist()])
    if len(stream) < _LEAST_BYTES:
        raise ValueError(f"{source} has {len(stream)} bytes of distinct paragraphs; training needs {_LEAST_BYTES}")
    cut = len(stream) - min(len(stream) // 20, _MOST_HELD_OUT)
    return Corpus(stream[:cut], stream[cut:])


def encode(text: str) -> np.ndarray:
    """A document, or the start of one."""
    return np.frombuffer(bytes([BOUNDARY]) + text.encode("utf-8", "replace"), np.uint8)


def decode(tokens: Sequence[int]) -> str:
    """The text up to the end of the document."""
    return bytes(tokens).partition(bytes([BOUNDARY]))[0].decode("utf-8", "replace")


def _windows(stream: np.ndarray, starts: np.ndarray, length: int) -> Batch:
    tokens = stream.take(starts[:, None] + np.arange(length + 1), mode="wrap").astype(np.int32)
    documents = np.cumsum(tokens[:, :-1] == BOUNDARY, 1, dtype=np.int32)
    return Batch(tokens[:, :-1], tokens[:, 1:], documents, np.ones(documents.shape, bool))
