"""``rayllm bench``: the same prompts through this product and its peers, one process each."""
