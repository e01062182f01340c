"""Flower Strategies that use only what a rule trusts."""
