"""What a beat does for jobs: `firing` turns due slots into runs, and `service` has its other duties."""
