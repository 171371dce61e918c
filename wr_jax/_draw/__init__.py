"""What a reset draws: masks, and fresh values from initializers."""
