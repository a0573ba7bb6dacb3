"""Splices: pipes from one job to another, whose data goes straight from node to node.

The homes of both jobs store a splice as `model/splice.py` defines it, since it is part of an event.
"""
