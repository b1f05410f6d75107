"""Export, int8 quantization and execution of ONNX graphs."""
