"""Flower's deployment runtime: the SuperLink, and the way through it to Flower's own nodes.

Flower has no public way to embed that runtime, so these modules use its private names.
"""
