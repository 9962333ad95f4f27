"""A Decoder as a model on Triton's Python back end. These modules can be imported only inside Triton.

A model that streams must be *decoupled*, and Triton refuses `infer` on such a model. So there are two models:
decoding.py has the one that holds the Decoder, and unary.py has one that takes `infer` and forwards it.
"""
