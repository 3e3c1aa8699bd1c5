"""Thin clients of the service."""
