"""From a request to configs and a verdict: what `cmtmae pretrain` chooses for the user."""
