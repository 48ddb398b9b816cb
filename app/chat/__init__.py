"""From messages to a prompt, and from tokens to a reply. It knows no HTTP and no protocol."""
