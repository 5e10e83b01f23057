import re
import subprocess
import sys

import pytest

from lax_linear.cli import main
from lax_linear.cli.presets import MIXERS


def losses(output):
    return map(float, re.search(r"held-out bits per byte: (\S+) \(bigram model: (\S+)\)", output).groups())


def test_a_trained_model_beats_the_bigram_and_continues_a_prompt(tmp_path, capsys):
    text, out = tmp_path / "text.txt", str(tmp_path / "runs" / "first")
    text.write_text("\n\n".join(f"{n}: the cat sat on the mat, then the rat ate the hat" for n in range(200)), "utf-16")
    options = ["--text", str(text), "--steps", "40", "--out", out, "--implementation", "xla"]
    assert main(["train", "--model", "retnet", *options]) == 0
    output = capsys.readouterr().out
    model, bigram = losses(output)
    assert model < 0.7 * bigram
    assert "implementation: xla (swiglu), xla (rms_norm), xla (linear_attention), xla (causal_conv1d) on" in output
    assert "sample:" in output
    assert main(["generate", out, "--prompt", "17: the c", "--temperature", "0", "--max-new-tokens", "9"]) == 0
    assert capsys.readouterr().out == "17: the cat sat on\n"


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow if n == "gdn" else pytest.mark.exhaustive) for n in MIXERS],
)
def test_every_model_beats_the_bigram_on_the_default_text(name, capsys):
    assert main(["train", "--model", name, "--steps", "100"]) == 0
    model, bigram = losses(capsys.readouterr().out)
    assert model < bigram - 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba2", pytest.param("hybrid", marks=pytest.mark.exhaustive)])
def test_the_other_kinds_of_model_start_to_learn(name, capsys):
    assert main(["train", "--model", name, "--steps", "8"]) == 0
    output = capsys.readouterr().out
    assert next(losses(output)) < 6 and "sample:" in output  # Guessing takes 8 bits.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--text", "absent.txt"], "cannot read absent.txt"),
        (["train", "--text", "short.txt"], "short.txt has 3 bytes"),
        (["train", "--out", "short.txt"], "cannot save to short.txt: it is a file"),
        (["train", "--out", "short.txt/run"], "cannot save to short.txt"),
        (["generate", "absent"], "config.json does not exist"),
    ],
)
def test_bad_paths_are_named_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("hi")
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out


@pytest.mark.parametrize("steps", ["0", "many"])
def test_bad_numbers_are_refused(steps, capsys):
    with pytest.raises(SystemExit):
        main(["train", "--steps", steps])
    assert f"--steps: expected an integer of at least 1, got '{steps}'" in capsys.readouterr().err


def test_a_flax_that_does_not_fit_jax_says_what_to_install(tmp_path):
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax/__init__.py").write_text("from jax import something_removed")
    script = "import sys; sys.path.insert(0, sys.argv[1]); from lax_linear.cli import main; sys.exit(main(['train']))"
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "something_removed" in result.stderr and "pip install --upgrade flax 'lax-linear[models]'" in result.stderr


def test_a_missing_extra_says_what_to_install():
    script = "import sys; sys.modules['flax'] = None; from lax_linear.cli import main; sys.exit(main(['train']))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install 'lax-linear[models]'" in result.stderr and "Traceback" not in result.stderr
