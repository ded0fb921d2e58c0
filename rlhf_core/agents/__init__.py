"""Episodes that are played by the user's own program, which calls the policy through the endpoint.

`player.py` runs many agents at once, and `agent_process.py` starts one. `episode.py` answers an agent's calls, and
`token_tree.py` turns them into one trajectory.
"""
