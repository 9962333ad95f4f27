"""Write the Transformer as ONNX graphs and native programs: a set for each target, all over the same weights."""
