# Exact pins are for what the notebooks' committed outputs depend on.
# On Linux x86-64, utils/launch.py builds from this file. Elsewhere it reads only the pip list.
# The markers leave out what has no wheel: tract on Linux for Arm, and OpenVINO on Intel Macs.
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
      - --prefer-binary
      - onnx==1.24.0
      - onnx-ir==1.2.0
      - onnx-shape-inference==0.4.0
      - onnxscript==0.7.2
      - onnxruntime==1.32.0; sys_platform != "darwin"
      - onnxruntime<=1.32.0; sys_platform == "darwin"  # 1.23 on Intel, and before macOS 14
      - tract==0.23.9; platform_machine != "aarch64"
      - openvino==2026.5.1; sys_platform != "darwin" or platform_machine != "x86_64"
      - numpy==2.5.4; python_version >= "3.12"
      - matplotlib==3.11.*
      - ipywidgets==8.1.*
      - anywidget==0.11.*
      - jupyterlab==4.7.*
      - nbval==0.11.0
      - netron  # never pinned: each release stops working after 180 days
      - -e .[course]
