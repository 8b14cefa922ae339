name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: sudo apt-get update && sudo apt-get install -y libportaudio2
      - run: rustup update stable && rustup component add clippy rustfmt
      - name: Keep the crates and the Rust build between runs
        uses: Swatinem/rust-cache@v2
        with:
          workspaces: examples/rust
      - run: python3 utils/launch.py test
        env:
          AUDIONNX_REQUIRE_ALL: "1"

  other-systems:
    # The committed outputs are Linux's, so here only each notebook's own assertions count.
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python utils/launch.py run python -m pip install -e ".[test]"
      - run: python utils/launch.py run audionnx fetch --allow-missing
      - run: >-
          python utils/launch.py run pytest -n 2 --dist loadfile
          --nbval-lax --nbval-current-env notebooks tests
