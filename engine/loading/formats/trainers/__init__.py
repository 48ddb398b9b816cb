"""The checkpoints that training scripts save."""
