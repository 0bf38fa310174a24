"""Readers of labels that are stored as geometries: vector files, labelme and COCO."""
