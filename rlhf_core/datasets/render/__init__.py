"""From conversations to tokens, through the model's chat template."""
