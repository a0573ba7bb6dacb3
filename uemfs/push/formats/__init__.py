"""The record modules that are built in."""
