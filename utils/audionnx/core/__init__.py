"""The helpers: load, describe, run, stream and measure. They import nothing else of audionnx.

A good order to read them in:

1. `audio`, `model`, `describe` and `metrics`: files in, numbers out.
2. `signature` and `inputs`: what a model declares, and what each input is for.
3. `runtimes`, `worker` and `session`: running a model, safely, in any runtime.
4. `state` and `find_state`: what a model carries from one call to the next.
5. `stream`, then `stft`, `vad`, `segments` and `pool`: live audio.
"""
