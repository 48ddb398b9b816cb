"""The endpoints: thin adapters between the wire and the service."""
