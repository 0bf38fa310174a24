"""The built-in augmentations, which `training.augmenter` applies."""
