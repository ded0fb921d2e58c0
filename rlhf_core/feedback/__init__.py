"""Human feedback: choosing pairs of answers to ask about, storing the labellers' judgements, and counting them."""
