"""Writes a merged model as a folder that transformers loads."""
