"""Whether the installation is doing its work, and if it is not, why."""
