"""What the admin, the commands and HTTP share, so that each only parses, calls one verb and presents."""
