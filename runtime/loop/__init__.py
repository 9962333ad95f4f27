"""The paper's method: draft, verify, accept. Start at step.py. Nothing here knows a back end or a model family."""
