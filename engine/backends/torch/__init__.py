"""The eager torch back end, for any device. It is the reference for the others."""
