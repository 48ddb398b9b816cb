"""What every endpoint shares: access, accounting and the sending of replies."""
