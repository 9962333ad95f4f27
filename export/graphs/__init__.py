"""Write the Transformer as ONNX graphs: a set for each target, all over the same weights."""
