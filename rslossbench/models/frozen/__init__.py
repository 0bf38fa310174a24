"""Networks on a frozen encoder, whose features are computed once."""
