"""Learns how a model reasons and calls tools, by rendering trial conversations through its chat template."""
