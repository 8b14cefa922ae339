name: A model or a notebook fails
description: A model will not load, stream or match, or a notebook does not do what it says.
body:
  - type: textarea
    id: what
    attributes:
      label: What did you do, and what happened?
      description: Name the notebook and the cell, or link the model if it is public.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of audionnx doctor
      description: >-
        Run `audionnx doctor MODEL --runtime RUNTIME`, with `--inputs feeds.npz` if you have real
        feeds. It shows names and a few values from your model, so read it before you post it.
        Write "no model" if none is involved.
      render: text
    validations:
      required: true
  - type: textarea
    id: versions
    attributes:
      label: Your system and versions
      description: The operating system, and `pip show audionnx onnx onnxruntime tract openvino`.
      render: text
