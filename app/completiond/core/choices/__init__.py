"""Turning sampled tokens into a choice's text, with its offsets, stops and bans."""
