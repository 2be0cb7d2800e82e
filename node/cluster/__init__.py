"""What nodes do together: placing models, holding their stages, routing requests."""
