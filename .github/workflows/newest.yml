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
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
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
