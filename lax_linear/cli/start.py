"""The model that a run starts from, and its tokenizer."""

import argparse
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from lax_linear import models
from lax_linear.cli.corpus import VOCAB_SIZE
from lax_linear.cli.mesh import shardings
from lax_linear.cli.presets import preset
from lax_linear.cli.tokenizer import VOCABULARY_FILES, Vocabulary, read_tokenizer
from lax_linear.models.checkpoints.files import CONFIG_FILE, read_config
from lax_linear.models.checkpoints.layouts import translate
from lax_linear.models.checkpoints.source import Source

_REMAT: dict[str, Any] = {"none": False, "elementwise": "elementwise", "full": True}


class Start:
    """Everything but the weights is read and checked at once.

    Attributes:
        vocabulary: None for bytes.
    """

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self.vocabulary = arguments, None
        self.name = arguments.init or arguments.config or arguments.model
        self._source = source = None if arguments.init is None else Source(arguments.init, arguments.revision)
        if source is not None and arguments.out is not None and source.folder.resolve() == arguments.out.resolve():
            raise ValueError(f"--out {arguments.out} would replace the model that --init starts from; name another")
        if (place := arguments.tokenizer) is not None:
            own = Path(place).expanduser()
            self.vocabulary = Vocabulary(read_tokenizer(own if own.exists() else Source(place)), source)
        elif source is not None and any(path.exists() for path in source.fetch(*VOCABULARY_FILES)):
            self.vocabulary = Vocabulary(read_tokenizer(source), source)

        needed = VOCAB_SIZE if self.vocabulary is None else max(self.vocabulary.tokenizer.get_vocab().values()) + 1
        if source is not None:
            self.config = _read_model_config(source.folder / CONFIG_FILE, needed)
        elif arguments.config is not None:
            self.config = _read_model_config(arguments.config.expanduser(), needed)
        else:
            self.config = models.Config.from_dict(preset(arguments.model) | {"vocab_size": needed})
        size, places = self.config.vocab_size, self.config.learned_positions
        if self.vocabulary is None and (size != VOCAB_SIZE or self.config.origin is not None):
            raise ValueError(f"{self.name} is not a byte-level model; name its tokenizer with --tokenizer")
        if size < needed:
            raise ValueError(f"{self.name} has a vocab_size of {size:,}, but the tokenizer needs {needed:,}")
        if places is not None and places < arguments.length:
            raise ValueError(f"{self.name} has {places:,} learned positions, fewer than --length {arguments.length}")

    def model(self) -> models.CausalLM:
        """On the current mesh, of which no device ever holds all of it."""
        arguments, source, key = self._arguments, self._source, jax.random.key(self._arguments.seed)
        options = {"implementation": arguments.implementation, "remat": _REMAT[arguments.remat], "fp8": arguments.fp8}
        options["dtype"] = None if arguments.dtype == "float32" and source is None else arguments.dtype
        if source is None:

            def create(key: jax.Array) -> models.CausalLM:
                return models.CausalLM(self.config, **options, rngs=nnx.Rngs(key))

            return jax.jit(create, out_shardings=shardings(jax.eval_shape(create, key)))(key)
        model = models.load_pretrained(
            arguments.init,
            revision=source.repository and source.folder.name,  # The commit that the tokenizer came from.
            param_dtype=None if arguments.lora else "float32",  # In 16 bits small updates would be rounded away.
            quantized=False,
            sharding=shardings,
            **options,
        )
        if not arguments.lora:
            return model
        alpha = arguments.lora_alpha or 2 * arguments.lora
        with jax.set_mesh(None):  # type: ignore[arg-type]
            return models.add_lora(model, arguments.lora, alpha, arguments.lora_targets, rngs=nnx.Rngs(arguments.seed))

    def settings(self, model: models.CausalLM) -> dict[str, str]:
        """What a resumed run must agree with. By content, so that files may move."""
        settings = {}
        if self._arguments.config is not None:
            settings["config"] = _digest(self.config.to_dict())
        if self._source is not None:
            settings["init"] = _digest(
                [self.config.to_dict(), int(_checksum(nnx.state(model, nnx.Not(nnx.LoRAParam))))]
            )
        if self.vocabulary is not None:
            tokenizer = self.vocabulary.tokenizer
            settings["tokenizer"] = _digest([tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token_id])
        return settings


def _read_model_config(path: Path, vocab_size: int) -> models.Config:
    """As `Config.to_dict` writes it, where `vocab_size` may be left out, or any checkpoint's `config.json`."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; it should be a model's config, in JSON")
    values = read_config(path)
    try:
        if "model_type" in values:
            return translate(values)
        own = values.get("config") if "format_version" in values else {"vocab_size": vocab_size} | values
        return dataclasses.replace(models.Config.from_dict(own), quantization=None)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


@jax.jit
def _checksum(weights: nnx.State) -> jax.Array:
    """A sum of integers, which is the same on any mesh."""
    words = (jax.lax.bitcast_convert_type(a, f"uint{8 * a.dtype.itemsize}") for a in jax.tree.leaves(weights))
    return jnp.stack([a.sum(dtype=jnp.uint32) for a in words]).sum()


def _digest(value: Any) -> str:
    return f"of digest {hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]}"
