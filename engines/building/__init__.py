"""Build TensorRT engines: for which GPUs, and with which profiles."""
