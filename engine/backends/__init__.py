"""The runners, each of which takes a batch through a model on one kind of back end."""
