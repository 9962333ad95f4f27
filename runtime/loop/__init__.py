"""The paper's method. Start at step.py. Nothing here knows a back end or a model family."""
