"""What `attempts` needs in a worker, so that a stored call runs as a broker's message would."""
