"""The benchmark commands work, at sizes whose times mean nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "figure"),
    [
        ("training --tiny gdn:elementwise:8", "tokens_per_second"),
        ("models --shapes tiny --layers 1 --tokens 32 --jobs prefill decode-1", "ms"),
        pytest.param("lora --shape tiny --layers 2 --tokens 32", "ms", marks=pytest.mark.exhaustive),
        pytest.param(
            "linear_attention --profile xla:gdn:tiny xla:rwkv7:tiny", "total_ms", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_benchmark_checks_and_times_its_cases(command, figure, tmp_path):
    out = tmp_path / "results.json"
    module, *arguments = command.split()
    subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments, "--out", out],
        cwd=Path(__file__).parents[1],
        check=True,
    )
    results = json.loads(out.read_text())["results"]
    assert results and all(row[figure] > 0 for row in results)


@pytest.mark.exhaustive
def test_the_serving_benchmark_times_the_engine_and_generate(tmp_path):
    out, sizes = tmp_path / "results.json", ["--shapes", "tiny", "--layers", "4", "--requests", "8", "--batch", "4"]
    command = [sys.executable, "-m", "benchmarks.serving", *sizes, "--out", out]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    rows = {row["job"]: row for row in json.loads(out.read_text())["results"]}
    assert rows["serve"]["tokens_per_second"] > 0 and rows["generate"]["tokens_per_second"] > 0
    assert rows["verify"]["verify_ms"] > 0 and rows["first-token"]["cached_ms"] > 0


@pytest.mark.exhaustive
def test_both_precisions_of_the_loss_benchmark_are_drawn(tmp_path):
    from benchmarks import charts

    out = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks.fp8_loss", "--tiny", "--steps", "3", "--out", out]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    record = json.loads(out.read_text())
    lines = charts.loss_chart(record).axes[0].lines
    assert [line.get_label().split(":")[0] for line in lines] == ["bfloat16", "FP8"]
    assert [line.get_xydata()[-1].tolist() for line in lines] == [
        [3, run["bits_per_byte"]] for run in record["results"]
    ]
