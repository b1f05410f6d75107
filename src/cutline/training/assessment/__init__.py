"""What a trained model's held-out captions show: the verdict, and the calibration of its checks."""
