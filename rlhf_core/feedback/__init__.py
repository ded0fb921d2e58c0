"""People's judgements of answers: asking for them, storing them and counting them."""
