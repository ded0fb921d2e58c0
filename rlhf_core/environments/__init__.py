"""Episodes of several turns: the user's environment, its tools, and the tokens between two turns."""
