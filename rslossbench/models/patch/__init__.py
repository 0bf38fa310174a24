"""Networks that classify the center pixel of a patch."""
