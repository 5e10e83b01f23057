"""`load_pretrained` and `save_pretrained`."""

import functools
import os
from pathlib import Path
from typing import Any

from lax_linear._ops.checks import python_int
from lax_linear.models.causal_lm import CausalLM
from lax_linear.models.checkpoints import companions, export, native
from lax_linear.models.checkpoints.files import CONFIG_FILE, read_config
from lax_linear.models.checkpoints.layouts import ARCHITECTURES
from lax_linear.models.checkpoints.savable import check_savable
from lax_linear.models.checkpoints.source import Source
from lax_linear.models.checkpoints.tensor_file import FLOATS
from lax_linear.models.checkpoints.tensors import abstract_model, filled, model_tensors, with_float32
from lax_linear.models.checkpoints.upstream import Upstream
from lax_linear.models.checkpoints.writing import Destination, write_once


def load_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    dtype: Any = None,
    param_dtype: Any = None,
    sharding: Any = None,
    revision: str | None = None,
    quantized: bool = True,
    mtp: bool | None = None,
    **options: Any,
) -> CausalLM:
    """Open a checkpoint of `save_pretrained`, transformers or flash-linear-attention.

    Only JSON and safetensors files are read. Anything that could not be honoured is an error that names it.

    Args:
        folder_or_hub_id: a string such as "owner/name" means the Hugging Face Hub, unless it is a local folder, or
            "owner" is one and no `revision` is given.
        dtype, param_dtype: as for `CausalLM`. By default, those that the model was saved with, and a tensor that
            was kept in float32 stays so.
        sharding: where the parameters go: one `jax.sharding.Sharding`, a tree of them shaped like the model, or
            a function from the abstract model to such a tree, as `parameter_shardings` is. Each host reads only
            what its devices hold.
        revision: a branch, tag or commit on the Hub.
        quantized: whether FP8 weights stay FP8, and frozen. False widens them to `param_dtype`.
        mtp: whether to read the prediction head. By default only a native checkpoint's is read.
        options: `implementation`, `remat`, `scan_layers` and `fp8`, as for `CausalLM`.
    """
    source = Source(folder_or_hub_id, revision)
    values = read_config(source.folder / CONFIG_FILE)
    is_native = "format_version" in values or values.get("format") == native.FORMAT
    checkpoint = (native.Native if is_native else Upstream)(values, source, quantized=quantized, mtp=mtp)
    given = {name: value for name, value in (("dtype", dtype), ("param_dtype", param_dtype)) if value is not None}
    options = checkpoint.dtypes | given | options
    model = abstract_model(checkpoint.config, **options)
    if param_dtype is None and (rounded := _rounded(model, checkpoint)):
        if model.dtype is None:  # The wide tensors would otherwise widen the activations.
            model = abstract_model(checkpoint.config, **options | {"dtype": options["param_dtype"]})
        model = with_float32(model, rounded)
    companions.remember_source(checkpoint.config.origin, source)
    return filled(model, checkpoint.read, sharding)


def _rounded(model: CausalLM, checkpoint: native.Native | Upstream) -> set[str]:
    """The 16-bit tensors of `model` that cannot hold what the checkpoint has for them."""
    return {
        name
        for name, tensor in model_tensors(model).items()
        if tensor.dtype.itemsize == 2
        and any(FLOATS.get(c, tensor.dtype) != tensor.dtype for c in checkpoint.codes(name))
    }


def save_pretrained(
    model: CausalLM,
    folder: str | os.PathLike[str],
    *,
    layout: str = "native",
    tokenizer: Any = None,
    max_shard_bytes: int = 50 * 10**9,
) -> None:
    """Write `config.json` and the weights to `folder`, creating it if need be. The host holds one tensor at a time.

    An earlier native checkpoint there is replaced atomically: if saving fails or is killed, the folder loads as the
    old model or the new one. Other files stay. Another program's config or weights are refused, and so is a model
    that could not be loaded back.

    For a model that is split over several hosts, call this in every process. The first writes the files.

    Args:
        layout: "native"; "upstream" for that of the checkpoint that the model came from; or a `model_type` of
            transformers or flash-linear-attention, such as "qwen3_5_text". An error names any setting that it lacks.
        tokenizer: one of transformers, a `tokenizer.json`, or a folder or Hub id. Its files and any
            `generation_config.json` go with the weights. By default an export to a folder without a tokenizer gets
            those of the checkpoint that this process loaded the model from.
        max_shard_bytes: the weights go into several files if they take more than this.
    """
    if not isinstance(model, CausalLM):
        raise TypeError(f"model must be a CausalLM, got {type(model).__name__}")
    layout = f"{layout}_text" if f"{layout}_text" in ARCHITECTURES else layout
    if layout not in ("native", "upstream", *ARCHITECTURES):
        known = ", ".join(sorted(ARCHITECTURES))
        raise ValueError(f"layout must be 'native' or 'upstream' or one of {known}, got {layout!r}")
    most_bytes, place = python_int("max_shard_bytes", max_shard_bytes, 1), Path(folder).expanduser()
    check_savable(model)
    config, files = model.config, {}
    if layout == "native":
        groups, write = native.groups(model), functools.partial(native.write, model)
    else:
        theirs = export.original_config(config) if layout == "upstream" else export.config_as(config, layout)
        groups, write = export.groups(model, theirs), functools.partial(export.write, model, theirs)
    if tokenizer is not None:
        files = companions.given_files(tokenizer, config.origin, place)
    elif layout != "native":
        files = companions.inherited_files(config.origin, place)
    spans_hosts = any(tensor.spans_hosts for tensor in model_tensors(model).values())
    write_once(groups, functools.partial(write, Destination(place, most_bytes, files), groups), spans_hosts)
