"""Acting on calls that are stored: inspecting, revoking, purging and retrying them."""
