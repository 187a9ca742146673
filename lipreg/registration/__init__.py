"""The numeric part of registration: arrays and tensors in LPS mm, and no files."""
