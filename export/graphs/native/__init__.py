"""The native target: the Transformer as programs for the native-cpu back end."""
