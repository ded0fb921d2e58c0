"""An HTTP endpoint that speaks OpenAI's and Anthropic's APIs. Agents train through it, and `rlhf host` serves with it.

`chat.py` has the request and the reply that all protocols share. `app.py` is the server, and `reply_writer.py` has a
sampler write the replies.
"""
