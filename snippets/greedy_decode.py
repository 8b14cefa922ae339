"""Decode greedily with a merged decoder and its key-value cache."""

import numpy as np


def greedy_decode(session, hidden_states, prompt, end, limit=200):
    """The tokens after `prompt`, up to `end`. `session` is an onnxruntime.InferenceSession."""
    feeds = {"encoder_hidden_states": hidden_states}
    caches = [given for given in session.get_inputs() if given.name.startswith("past_key_values")]
    for cache in caches:
        _, heads, _, width = cache.shape
        feeds[cache.name] = np.zeros((1, heads, 0, width), hidden_states.dtype)
    outputs = ["logits", *(cache.name.replace("past_key_values", "present") for cache in caches)]

    tokens = []
    while len(tokens) < limit:
        feeds["input_ids"] = np.int64([tokens[-1:] or prompt])
        feeds["use_cache_branch"] = np.array([bool(tokens)])
        logits, *present = session.run(outputs, feeds)
        for cache, array in zip(caches, present, strict=True):
            if not tokens or ".decoder." in cache.name:  # the others are now placeholders
                feeds[cache.name] = array
        if (token := int(logits[0, -1].argmax())) == end:
            break
        tokens.append(token)
    return tokens
