"""Continuous batching: many threads and coroutines share one running batch.

scheduler.py is the entry, and decides which thread runs steps. batcher.py lets requests join and leave between steps,
admission.py chooses who joins, and batch.py gives out the KV cache slots. process.py handles exit and fork.
"""
