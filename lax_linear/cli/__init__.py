"""The `lax-linear` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`. It imports Flax only inside `run`,
so that help, and commands that need only JAX, work without the `models` extra.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from lax_linear import __version__
from lax_linear.cli import chat, check, generate, train

_COMMANDS = {"train": train, "generate": generate, "chat": chat, "check": check}
_MODELS_EXTRA = ("flax", "optax", "orbax", "safetensors", "huggingface_hub", "tokenizers", "transformers", "tqdm")
_EXTRAS = dict.fromkeys(_MODELS_EXTRA, "models") | dict.fromkeys(("pyarrow", "tensorboardX"), "train")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lax-linear", description="Train and sample linear-attention models.")
    parser.add_argument("--version", action="version", version=f"lax-linear {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A sample may hold characters that the terminal lacks.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would bury an error's one line in a log.
    try:
        return _COMMANDS[arguments.command].run(arguments) or 0
    except ImportError as error:
        if error.name not in _EXTRAS:
            raise
        missing = f"{error.name} is not installed; install it with: pip install 'lax-linear[{_EXTRAS[error.name]}]'"
        message = missing if isinstance(error, ModuleNotFoundError) else str(error)
    except (OSError, ValueError, NotImplementedError, FloatingPointError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"lax-linear {arguments.command}: error: {' '.join(message.splitlines())}", file=sys.stderr)
    return 1
