"""The served models, and the requests that are running on them."""
