"""Turns conversations into tokens, through the model's chat template.

Start at `renderer.Renderer`. It has `sequences` lay a conversation out as text, and `encoder` tokenise that text.
"""
