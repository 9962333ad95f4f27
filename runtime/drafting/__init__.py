"""Drafters guess the next tokens, and planner.py decides which one runs and how far.

A wrong guess costs time, and never changes lossless output.
"""
