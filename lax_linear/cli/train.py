"""Train or fine-tune a language model. By default a small byte-level one, with its held-out loss and a sample."""

import argparse
import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from lax_linear._ops.dispatch import logger
from lax_linear.cli import data, mesh, recipe
from lax_linear.cli.documents import Encoder
from lax_linear.cli.generate import continuations
from lax_linear.cli.metrics import Metrics
from lax_linear.cli.options import add_shared_options, number
from lax_linear.cli.presets import MIXERS

# The options that are of no use without another.
_NEEDS = {"resume": "out", "tensorboard": "out", "validation": "data", "tokenizer": "data", "revision": "init"}
_NEEDS |= {"lora": "init", "lora_alpha": "lora", "lora_targets": "lora"}
# Those that decide the losses, besides the recipe's and the files.
_DECISIVE = ("dtype", "fp8", "text_field", "shuffle_size", "lora", "lora_alpha", "lora_targets")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("the model")
    start = model.add_mutually_exclusive_group()
    start.add_argument("--model", choices=MIXERS, default="gdn", help="a small preset (default: %(default)s)")
    start.add_argument("--config", type=Path, metavar="FILE", help="a new model of this config, in JSON")
    start.add_argument("--init", metavar="DIR_OR_HUB_ID", help="a checkpoint to start from")
    model.add_argument("--revision", metavar="NAME", help="a branch, tag or commit of --init on the Hub")
    model.add_argument("--tokenizer", metavar="FILE_DIR_OR_HUB_ID", help="default: that of --init, or bytes")
    model.add_argument("--lora", type=number(int, 1), metavar="RANK", help="train only adapters of this rank")
    model.add_argument("--lora-alpha", type=number(float, 1e-6), metavar="X", help="default: twice the rank")
    model.add_argument("--lora-targets", nargs="+", metavar="NAME", help="such as q_proj (default: every projection)")
    model.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="to compute in")
    model.add_argument("--fp8", action="store_true", help="multiply by the blocks' projections in FP8")
    model.add_argument("--remat", choices=("none", "elementwise", "full"), default="none", help="what to recompute")
    data.add_arguments(parser.add_argument_group("the data"))
    recipe.add_arguments(parser.add_argument_group("sizes and schedule"))
    output = parser.add_argument_group("the output")
    output.add_argument("--out", type=Path, metavar="DIR", help="save the model, checkpoints and metrics here")
    output.add_argument("--save-every", type=number(int, 1), default=100, metavar="N", help="default: %(default)s")
    output.add_argument("--resume", action="store_true", help="continue from the checkpoint in --out")
    output.add_argument("--tensorboard", action="store_true", help="write the metrics for TensorBoard too")
    mesh.add_arguments(parser.add_argument_group("devices"))
    add_shared_options(parser)


def run(arguments: argparse.Namespace) -> None:
    for name, needed in _NEEDS.items():
        if getattr(arguments, name) and getattr(arguments, needed) is None:
            raise ValueError(f"--{name.replace('_', '-')} needs --{needed}")
    plan = recipe.Recipe.of(arguments)
    mesh.join_hosts(arguments.coordinator, arguments.processes, arguments.process_id)
    with contextlib.redirect_stdout(io.StringIO()) if jax.process_index() else contextlib.nullcontext():
        _run(arguments, plan)


def _run(arguments: argparse.Namespace, plan: recipe.Recipe) -> None:
    import lax_linear.models  # noqa: F401  (first, as it explains a Flax that cannot be imported)

    # isort: split
    from flax import nnx

    from lax_linear.cli import saving
    from lax_linear.cli.snapshots import Snapshots
    from lax_linear.cli.start import Start
    from lax_linear.cli.training import train, validation_loss

    devices = mesh.make_mesh(arguments.mesh, plan.micro_rows, plan.length)
    start = Start(arguments)
    vocabulary = start.vocabulary
    if arguments.data is not None:
        tokenizing = () if vocabulary is None else (vocabulary.tokenizer, vocabulary.stop_tokens)
        source = data.streamed_data(arguments, plan, Encoder(arguments.text_field, *tokenizing))
    elif vocabulary is None:
        source = data.text_data(arguments.text, plan, arguments.seed)
    else:
        raise ValueError(f"{start.name} has a tokenizer, and --text is read as bytes; name the files with --data")
    out = None if arguments.out is None else saving.prepare(arguments.out, vocabulary)

    with contextlib.nullcontext() if devices is None else jax.set_mesh(devices):
        with _implementations_chosen() as chosen, contextlib.ExitStack() as stack:
            outputs: dict[str, Any] = {}
            if out is not None and jax.process_index() == 0:
                outputs["metrics"] = stack.enter_context(contextlib.closing(Metrics(out, arguments.tensorboard)))
            model = start.model()
            print(source.summary)
            adapters = f", {_size(nnx.state(model, nnx.LoRAParam)):,} of them in adapters" if arguments.lora else ""
            print(f"model: {start.name}, {_size(model):,} parameters{adapters}", flush=True)
            if out is not None:
                settings = _settings(arguments, plan) | start.settings(model) | source.settings
                options = {"every": arguments.save_every, "resume": arguments.resume}
                outputs["snapshots"] = stack.enter_context(Snapshots(out / "checkpoints", settings, **options))
            losses = train(model, source, plan, validate_every=arguments.validate_every, **outputs)
        held_out = validation_loss(model, source) if source.validation else None
        if arguments.lora:
            model = saving.merged(model, out)
    if out is not None:
        saving.save(out, model, vocabulary, losses)
        print(f"saved to {out}")

    unit = "bits per byte" if source.in_bits else "nats per token"
    if held_out is None:
        print(f"training {unit}: {sum(losses[-20:]) / len(losses[-20:]):.3f}")
    else:
        baseline = "" if source.corpus is None else f" (bigram model: {source.corpus.bigram_bits_per_byte():.3f})"
        print(f"held-out {unit}: {held_out:.3f}{baseline}")
    ran = ", ".join(f"{name} ({op})" for op, name in sorted(chosen, reverse=True))
    print(f"implementation: {ran or 'none, as no step was left'} on {jax.devices()[0].device_kind}")
    if source.corpus is not None and jax.process_count() == 1 and not model.config.learned_positions:
        on_one_device = jax.device_put(jax.device_get(model))
        print("sample:", *continuations(on_one_device, "", arguments.seed, count=3), sep="\n\n")


def _size(tree: Any) -> int:
    return sum(a.size for a in jax.tree.leaves(tree))


def _settings(arguments: argparse.Namespace, plan: recipe.Recipe) -> dict[str, Any]:
    """The options that decide the losses. Most are left out where they have their defaults, as `Snapshots` allows."""
    add_arguments(parser := argparse.ArgumentParser())
    defaults = vars(parser.parse_args([])) | vars(recipe.Recipe())
    given = {name: getattr(arguments, name) for name in _DECISIVE} | vars(plan)
    del given["micro_batches"]  # Like the mesh, it may change with the machine.
    changed = {name.replace("_", "-"): value for name, value in given.items() if value != defaults[name]}
    return {name: getattr(arguments, name) for name in ("model", "steps", "seed")} | changed


@contextlib.contextmanager
def _implementations_chosen() -> Iterator[set[tuple[str, str]]]:
    """Collects (op, implementation) for every op traced meanwhile."""
    chosen: set[tuple[str, str]] = set()

    def note(record: logging.LogRecord) -> bool:
        if hasattr(record, "op") and hasattr(record, "implementation"):
            chosen.add((record.op, record.implementation))
        return record.levelno >= shown

    level, shown = logger.level, logger.getEffectiveLevel()
    logger.setLevel(min(shown, logging.INFO))
    logger.addFilter(note)
    try:
        yield chosen
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)
