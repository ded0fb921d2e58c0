"""Multi-turn episodes, in which the user's environment and its tools answer the policy.

`interface.py` describes what an environment is. `player.py` runs many episodes at once, `episode.py` holds the steps
of one, and `episode_process.py` calls the user's code. `mcp_server.py` and `openenv.py` connect to others' servers.
"""
