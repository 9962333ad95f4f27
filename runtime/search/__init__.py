"""The ways to choose tokens from the verifier's scores. Each implements `Search` in loop/request.py."""
