"""`predict` and `evaluate`: writes class maps with a finished run, and scores the class maps of any tool."""
