"""Turns rows into conversations.

`row_shapes` has the parser. It asks `column_roles` which column holds what, and `messages` to convert each value.
"""
