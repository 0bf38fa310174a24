"""Losses over label sets."""
