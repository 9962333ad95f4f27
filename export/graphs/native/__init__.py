"""The instructions of the programs for the native-cpu back end."""
