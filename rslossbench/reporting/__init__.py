"""Renders aggregated rows as terminal tables, records and report files. No module here imports torch."""
