"""The built-in datasets. Each factory is named after its dataset."""
