"""The segmentation datasets of torchgeo, as `--dataset torchgeo:ClassName`."""
