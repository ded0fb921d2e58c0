"""The APIs that the endpoint speaks. Each reads its requests into a `ChatRequest`, and writes the replies.

`table.py` lists them, and `exchange.py` is what each one implements. `fields.py` reads JSON, `request_parts.py` reads
what the requests have in common, and `errors.py` writes the errors.
"""
