"""A Decoder as a model on Triton's Python back end. These modules load only inside Triton.

A model that streams must be *decoupled*, and Triton refuses `infer` on such a model. So there are two: decoding.py has
the one that holds the Decoder, and unary.py one that takes `infer` and passes it on, through relay.py.
"""
