"""The JSON that crosses the wire, as structs."""
