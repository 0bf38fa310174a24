"""Label semantics: each label is a set of classes."""
