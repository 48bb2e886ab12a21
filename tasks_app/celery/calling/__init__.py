"""What `publishing` needs in the caller's process, before a call is stored."""
