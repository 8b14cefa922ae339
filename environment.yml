# Exact pins are for what the notebooks' committed outputs depend on.
# utils/launch.py also reads the pip list, for machines without conda.
name: audionnx
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.10
  - torchaudio=2.10
  - actionlint
  - pip
  - pip:
      - onnx==1.24.0
      - onnx-ir==1.2.0
      - onnx-shape-inference==0.4.0
      - onnxscript==0.7.2
      - onnxruntime==1.32.0
      - tract==0.23.9
      - openvino==2026.5.1
      - numpy==2.5.4; python_version >= "3.12"
      - matplotlib==3.11.*
      - ipywidgets==8.1.*
      - jupyterlab==4.7.*
      - nbval==0.11.0
      - netron  # never pinned: each release stops working after 180 days
      - -e .[course]
