# The course pins its runtimes. This shows what a new release changes, before a reader meets it.
name: Newest runtimes

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: rustup update stable && rustup component add clippy rustfmt
      - name: Keep the crates and the Rust build between runs
        uses: Swatinem/rust-cache@v2
        with:
          workspaces: examples/rust
      - run: python3 utils/launch.py run python -m pip install -e ".[test]"
      - name: Upgrade past the pins
        run: >-
          python3 utils/launch.py run python -m pip install --upgrade
          onnxruntime tract openvino onnx onnx-ir onnxscript onnx-shape-inference
      - run: python3 utils/launch.py run audionnx fetch
      - name: Test, with each notebook's own assertions but not its exact outputs
        run: >-
          python3 utils/launch.py run pytest -n 2 --dist loadfile
          --nbval-lax --nbval-current-env notebooks tests

  long-rust-builds:
    name: Burn, and tract's command line
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      AUDIONNX_REQUIRE_ALL: "1"
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: rustup update stable && rustup component add clippy rustfmt
      - run: python -m pip install -e ".[show]" hypothesis nbval pytest
      - run: cargo install tract-cli@0.23.9 --debug --no-default-features --features onnx
      - run: pytest tests/examples/rust/slow_burn.py tests/examples/rust/slow_tract_cli.py

  lowest:
    name: The lower bounds in pyproject.toml
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: pipx install uv
      - run: uv venv --seed --python 3.11
      - run: uv pip install --resolution lowest-direct -e ".[tract,openvino,show]"
      - name: Install the test tools, with the course's pins on the code that we check against
        run: >-
          uv pip install --torch-backend cpu hypothesis markdown-it-py nbval pytest
          silero-vad==6.2.3 "torch==2.10.*" "torchaudio==2.10.*"
      - run: >-
          .venv/bin/pytest tests/core tests/tools/batching tests/verify tests/tools/repair
