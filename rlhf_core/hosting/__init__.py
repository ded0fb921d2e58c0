"""`rlhf host`: serves a model behind the endpoint, and follows the champion through promotions and rollbacks.

Start reading at `serving.py`. `backend.py` admits requests and hands them to an engine, which is a child process.
`supervisor.py` starts, replaces and restarts the engines.
"""
