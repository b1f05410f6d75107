"""`cutline.export`: ONNX bundles and transformers checkpoints."""
