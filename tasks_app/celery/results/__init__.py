"""What the result backends need, both Belfry's own (`backend`) and a project's Redis."""
