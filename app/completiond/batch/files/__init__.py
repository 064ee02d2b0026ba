"""Inputs and outputs on disk, and the record of what is done."""
