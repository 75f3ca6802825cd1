"""The parts of libcomm that need PyTorch."""
