"""A user's own `nn.Module`, named by --model-class."""
