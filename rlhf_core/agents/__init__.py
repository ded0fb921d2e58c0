"""Episodes that are played by the user's own program, which calls the policy through the endpoint."""
