"""What every protocol shares: routing, access, accounting, request bodies and streams."""
